"""Plan launches of rms_norm.cu, rms_norm_backward.cu and to_fp8.cu."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ridgeline.ops.norm import calls, routes
from ridgeline.ops.norm.calls import NormBackwardCall, NormCall, ToFP8Call
from ridgeline.ops.norm.routes import Route
from ridgeline.runtime import device as devices
from ridgeline.runtime import reduction
from ridgeline.runtime.launch import ELEMENT_NAMES, VECTOR_BYTES, Kernel, Planner, ceil_div, integers, kernel_name
from ridgeline.runtime.layouts import as_rows
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation

_HERE = Path(__file__).parent
Results = Callable[[NormBackwardCall], dict[str, torch.Tensor]]


def row_macros(route: Route, element: str, stream: str, weight: str) -> dict[str, Any]:
    geometry = {"LANES": route.lanes, "ROWS": route.rows, "HELD": route.held, "WHOLE": route.whole}
    return {"ELEMENT": element, "STREAM": stream, "WEIGHT": weight, **geometry, "PDL": 1}


@cache
def forward_kernel(route: Route, element: str, stream: str, weight: str, has_residual: bool, fp8: bool) -> Kernel:
    name = kernel_name("rms_norm_forward", element, residual=has_residual, fp8=fp8)
    macros = row_macros(route, element, stream, weight) | {"RESIDUAL": has_residual, "FP8": fp8}
    return Kernel(_HERE / "rms_norm.cu", route.threads, route.totals_bytes * (2 if fp8 else 1), name=name, **macros)


@cache
def to_fp8_kernel(route: Route, element: str, has_factor: bool) -> Kernel:
    name, macros = kernel_name("to_fp8", element, gated=has_factor), row_macros(route, element, element, element)
    return Kernel(_HERE / "to_fp8.cu", route.threads, route.totals_bytes, name=name, **macros, FACTOR=has_factor)


@cache
def backward_kernel(route: Route, element: str, stream: str, weight: str) -> Kernel:
    return Kernel(
        _HERE / "rms_norm_backward.cu",
        route.threads,
        route.backward_shared_bytes,
        name=kernel_name("rms_norm_backward", element),
        **row_macros(route, element, stream, weight),
        BLOCKS_PER_SM=route.backward_blocks_per_sm,
    )


def element_names(*tensors: torch.Tensor | None) -> list[str]:
    return ["f32" if tensor is None else ELEMENT_NAMES[tensor.dtype] for tensor in tensors]


def _sizes(call: Any) -> bytes:
    return integers(*as_rows(call[0]).shape, call.eps_outside) + struct.pack("d", call.eps)


def _with_dense_rows(call: Any, names: tuple[str, ...], plan: Any) -> Implementation:
    route = routes.choose(call[0].shape[-1])
    rows = Requirement(VECTOR_BYTES if route.whole else 1, as_rows)
    return ensure_layout(call, dict.fromkeys(names, rows), lambda call: plan(call, route))


def _plan_forward(call: NormCall, route: Route, fp8: bool) -> Implementation:
    results = calls.fp8_results(call) if fp8 else calls.results(call)
    planner = Planner(call, results)
    if call.x.numel():
        kernel = forward_kernel(
            route, *element_names(call.x, results.get("h", call.x), call.weight), "h" in results, fp8
        )
        x, residual, y, scales, h = (planner.array(name, as_rows) for name in ("x", "residual", "y", "scales", "h"))
        fields = x, residual, planner.array("weight"), y, scales, h, _sizes(call)
        planner.launch(kernel, ceil_div(len(as_rows(call.x)), route.rows), *fields)
    return planner.plan()


def _plan_to_fp8(call: ToFP8Call, route: Route) -> Implementation:
    planner, (rows, width) = Planner(call, calls.fp8_rows(call)), as_rows(call.x).shape
    kernel = to_fp8_kernel(route, ELEMENT_NAMES[call.x.dtype], call.factor is not None)
    arrays = (planner.array(name, as_rows) for name in ("x", "factor", "y", "scales"))
    planner.launch(kernel, ceil_div(rows, route.rows), *arrays, integers(rows, width))
    return planner.plan()


def _plan_backward(call: NormBackwardCall, route: Route, results: Results) -> Implementation:
    rows, width = as_rows(call.h).shape
    ctas = min(ceil_div(rows, route.rows), devices.gpu(call.h.device).sm_count * route.backward_blocks_per_sm)
    shape = (ctas, 1, reduction.padded(width))
    scratch = {"partials": call.h.new_empty(shape, dtype=torch.float32)} if call.want_dweight else {}
    planner = Planner(call, results(call), scratch)
    h, *others = (planner.array(name, as_rows) for name in ("h", "dy", "dh", "dx", "rounded"))
    fields = h, planner.array("weight"), *others, planner.array("partials"), _sizes(call), integers(ctas)
    planner.launch(backward_kernel(route, *element_names(call.dy, call.h, call.weight)), ctas, *fields)
    if call.want_dweight:
        target = planner.array("dweight", lambda whole: whole[None, None])
        reduction.launch(planner, [reduction.Job(planner.array("partials"), target, ctas, 1, 1, width)])
    return planner.plan()


def plan_forward(call: NormCall, fp8: bool) -> Implementation:
    return _with_dense_rows(call, ("x", "residual", "weight"), partial(_plan_forward, fp8=fp8))


def plan_to_fp8(call: ToFP8Call) -> Implementation:
    return _with_dense_rows(call, ("x", "factor"), _plan_to_fp8)


def plan_backward(call: NormBackwardCall, results: Results) -> Implementation:
    if call.h.numel() == 0:
        return lambda call: [gradient.zero_() for gradient in results(call).values()]
    return _with_dense_rows(call, ("h", "weight", "dy", "dh"), partial(_plan_backward, results=results))
