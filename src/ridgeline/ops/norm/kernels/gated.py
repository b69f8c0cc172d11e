"""Plan launches of gated.cu and gated_backward.cu."""

from __future__ import annotations

import struct
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.norm import calls, routes
from ridgeline.ops.norm.calls import GatedBackwardCall, GatedCall
from ridgeline.ops.norm.kernels.rms_norm import element_names, row_macros
from ridgeline.ops.norm.routes import Route
from ridgeline.runtime import device as devices
from ridgeline.runtime import reduction
from ridgeline.runtime.launch import VECTOR_BYTES, Kernel, Planner, ceil_div, divisor, integers, kernel_name
from ridgeline.runtime.layouts import as_rows
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation

_HERE = Path(__file__).parent


@cache
def kernel(route: Route, element: str, weight: str, norm_first: bool, backward: bool) -> Kernel:
    name = kernel_name("gated_rms_norm", "backward" if backward else "forward", element)
    macros = row_macros(route, element, element, weight) | {"NORM_FIRST": norm_first}
    if not backward:
        return Kernel(_HERE / "gated.cu", route.threads, route.totals_bytes, name=name, **macros)
    macros["BLOCKS_PER_SM"] = route.backward_blocks_per_sm if route.whole else 1
    return Kernel(_HERE / "gated_backward.cu", route.threads, route.backward_shared_bytes, name=name, **macros)


def _grouped(call: Any, tensor: Tensor) -> Tensor:
    return as_rows(tensor).unflatten(1, (call.groups, call.x.shape[-1] // call.groups))


def _launch(planner: Planner, call: Any, route: Route, ctas: int, names: tuple[str, ...], *more: Any) -> None:
    """`more` are the backward pass's partial sums and its count of CTAs."""
    tokens, _, width = _grouped(call, call.x).shape
    planner.launch(
        kernel(route, *element_names(call.x, call.weight), call.norm_before_gate, bool(more)),
        ctas * call.groups,
        *(planner.array(name, partial(_grouped, call)) for name in names),
        planner.array("weight", lambda weight: _grouped(call, weight)[0]),
        *more[:1],
        integers(tokens, width, False) + struct.pack("d", call.eps),
        *more[1:],
        divisor(call.groups),
    )


def _plan_forward(route: Route, call: GatedCall) -> Implementation:
    planner = Planner(call, calls.gated_results(call))
    if call.x.numel():
        _launch(planner, call, route, ceil_div(len(as_rows(call.x)), route.rows), ("x", "z", "y"))
    return planner.plan()


def _plan_backward(route: Route, call: GatedBackwardCall) -> Implementation:
    tokens, groups, width = _grouped(call, call.x).shape
    resident = devices.gpu(call.x.device).sm_count * route.backward_blocks_per_sm
    ctas = min(ceil_div(tokens, route.rows), max(resident // groups, 1))
    scratch = {"partials": call.x.new_empty((ctas, groups, reduction.padded(width)), dtype=torch.float32)}
    planner = Planner(call, calls.gated_gradients(call), scratch)
    partials = planner.array("partials")
    _launch(planner, call, route, ctas, ("x", "z", "dy", "dx", "dz", "y"), partials, integers(ctas))
    target = planner.array("dweight", partial(_grouped, call))
    reduction.launch(planner, [reduction.Job(partials, target, ctas, 1, groups, width)])
    return planner.plan()


def _with_dense_rows(call: Any, plan: Any) -> Implementation:
    route = routes.choose(call.x.shape[-1] // call.groups)
    names = [name for name in ("x", "z", "weight", "dy", "destination") if name in call._fields]
    rows = Requirement(VECTOR_BYTES if route.whole else 1, as_rows)
    return ensure_layout(call, dict.fromkeys(names, rows), partial(plan, route))


def plan_forward(call: GatedCall) -> Implementation:
    return _with_dense_rows(call, _plan_forward)


def plan_backward(call: GatedBackwardCall) -> Implementation:
    if call.x.numel() == 0:
        return lambda call: [gradient.zero_() for gradient in calls.gated_gradients(call).values()]
    return _with_dense_rows(call, _plan_backward)
