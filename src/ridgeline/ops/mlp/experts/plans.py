"""Plan the launches: two GEMVs for few tokens, and for many a sort, a gather, two grouped GEMMs and a weighted sum."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ridgeline.ops.mlp import kernels as mlp_kernels
from ridgeline.ops.mlp.experts import calls, routes
from ridgeline.ops.mlp.experts.calls import ExpertsCall
from ridgeline.ops.mlp.experts.routes import Gemvs, Phase, Shape
from ridgeline.ops.nvfp4 import kernels as nvfp4_kernels
from ridgeline.ops.nvfp4.calls import BLOCK
from ridgeline.ops.nvfp4.kernels import fp4_hardware, grouped
from ridgeline.ops.nvfp4.kernels.gemm import code_alignment, gemv_uses_hardware, grain_of
from ridgeline.ops.nvfp4.routes import GroupedGemm
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import (
    ELEMENT_NAMES,
    VECTOR_BYTES,
    WARP,
    Field,
    Kernel,
    Planner,
    ceil_div,
    divisor,
    integers,
    kernel_name,
)
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation

_SORT_WARPS = 32


@cache
def gemv_kernel(
    phase: Phase, element: str, grain: int, matrices: int = 1, activation: int | None = None, in_hardware: bool = False
) -> Kernel:
    route, activates = phase.gemv, activation is not None
    macros = {name.upper(): value for name, value in asdict(route).items()}
    macros |= {"INPUT": element, "GRAIN": grain, "MATRICES": matrices, "K_WARPS": phase.k_warps}
    macros |= {"ACTIVATES": activates, "ACTIVATION": activation or 0, **fp4_hardware.macros(in_hardware)}
    source = Path(nvfp4_kernels.__file__).with_name("expert_gemv.cu")
    name = kernel_name("nvfp4_expert_gemv", element, up=activates, gate=matrices > 1, cvt=in_hardware)
    return Kernel(source, route.threads, route.shared_bytes(2), name=name, **macros, PDL=1)


@cache
def sort_kernel(places: bool) -> Kernel:
    source, name = Path(mlp_kernels.__file__).with_name("sort_pairs.cu"), "place_pairs" if places else "count_pairs"
    return Kernel(
        source, _SORT_WARPS * WARP, 4 * _SORT_WARPS, name=kernel_name(name), PLACES=places, WARPS=_SORT_WARPS, PDL=1
    )


def shape_of(call: ExpertsCall) -> Shape:
    (count, width, _), first = call.up_codes.shape, len(calls.first_layers(call))
    return Shape(len(call.x), call.indices.shape[1], count, call.x.shape[1], width, call.down_codes.shape[1], first)


def route_of(call: ExpertsCall) -> Gemvs | GroupedGemm | None:
    return routes.choose(devices.gpu(call.x.device), shape_of(call), call.x.element_size())


def _matrices(planner: Planner, call: ExpertsCall, *layers: str) -> Iterator[Field]:
    """Yield the fields of each layer's `Matrix`, in which the expert is the last axis."""
    for layer in layers:
        codes = calls.matrix(call, layer).weight
        yield from (planner.array(f"{layer}_{part}", lambda t: t.permute(1, 2, 0)) for part in ("codes", "scales"))
        yield planner.array(f"{layer}_global_scale", lambda scale, codes=codes: calls.scale_of_rows(scale, codes).T)  # type: ignore[misc]
        yield planner.array("absent")


def _plan_gemvs(route: Gemvs, call: ExpertsCall) -> Implementation:
    shape, element = shape_of(call), ELEMENT_NAMES[call.x.dtype]
    pairs, in_hardware = shape.tokens * shape.top_k, gemv_uses_hardware(element, call.x.device)
    planner = Planner(call, calls.results(call), {"intermediate": call.x.new_empty((pairs, shape.intermediate))})

    def launch(phase: Phase, layers: tuple[str, ...], x: str, y: str, rows: int, activation: int | None) -> None:
        _, outputs, blocks = calls.matrix(call, layers[0]).scales.shape
        planner.launch(
            gemv_kernel(phase, element, grain_of(blocks), len(layers), activation, in_hardware),
            rows * ceil_div(outputs * len(layers), phase.gemv.outputs),
            *(planner.array(x), planner.array("absent"), *_matrices(planner, call, *layers), planner.array(y)),
            integers(rows, outputs, blocks) + divisor(rows),
            *map(planner.array, ("indices", "weights", "residual")),
            integers(shape.experts) + divisor(shape.top_k),
        )

    launch(route.up, calls.first_layers(call), "x", "intermediate", pairs, call.activation)
    launch(route.down, ("down",), "intermediate", "y", shape.tokens, None)
    return planner.plan()


def _plan_gemms(route: GroupedGemm, call: ExpertsCall) -> Implementation:
    shape, element, results = shape_of(call), ELEMENT_NAMES[call.x.dtype], calls.results(call)
    pairs, sm_count = shape.tokens * shape.top_k, devices.gpu(call.x.device).sm_count
    used = min(shape.experts, pairs)
    rows = (pairs + used * (grouped.ROW_ALIGNMENT - 1)) // grouped.ROW_ALIGNMENT * grouped.ROW_ALIGNMENT
    tiles, new_integers = (pairs + used * (route.rows - 1)) // route.rows, partial(call.x.new_empty, dtype=torch.int32)
    scratch: dict[str, Tensor] = {
        "counts": new_integers((shape.experts, _SORT_WARPS + 1)),
        "positions": new_integers(pairs),
        "sources": new_integers(rows),
        "tiles": new_integers((1 + tiles, 3)),
        # It has room for the experts' results too, which take its place.
        "arranged": grouped.arranged_like(call.x, rows, max(shape.hidden, shape.outputs)),
        "intermediate": grouped.arranged_like(call.x, rows, shape.intermediate),
    }
    planner = Planner(call, results, scratch)
    for places in (False, True):
        planner.launch(
            sort_kernel(places),
            shape.experts,
            planner.array("indices", torch.flatten),
            *map(planner.array, ("counts", "positions", "sources", "tiles")),
            integers(pairs, shape.experts, rows, ceil_div(pairs, _SORT_WARPS), route.rows) + divisor(shape.top_k),
        )
    steps = ceil_div(shape.hidden, grouped.WARPGROUP_STEP)
    grouped.arrange(planner, planner.array("x"), rows, shape.hidden, scratch["arranged"][:, :steps])
    of_pairs = planner.array("arranged", lambda room: room.as_strided((rows, shape.outputs), (shape.outputs, 1)))

    def launch(layers: tuple[str, ...], x: str, y: Field, width: int, outputs: int, activation: int | None) -> None:
        ctas, sizes = grouped.sizes(route, (rows, outputs, width // BLOCK), tiles, len(layers), sm_count)
        kernel = grouped.kernel_for(route, element, element, grain_of(width // BLOCK), len(layers), activation)
        fields = planner.array(x), planner.array("tiles"), *_matrices(planner, call, *layers), y
        planner.launch(kernel, ctas, *fields, sizes)

    intermediate = planner.array("intermediate")
    launch(calls.first_layers(call), "arranged", intermediate, shape.hidden, shape.intermediate, call.activation)
    launch(("down",), "intermediate", of_pairs, shape.intermediate, shape.outputs, None)
    positions = planner.array("positions", lambda flat: flat.view(shape.tokens, shape.top_k))
    fields = of_pairs, positions, *map(planner.array, ("weights", "residual", "y"))
    grouped.combine(planner, fields, call.x.dtype, results["y"], route, top_k=shape.top_k)
    return planner.plan()


def plan(call: ExpertsCall) -> Implementation | None:
    """Return None where the weights are to be expanded instead."""
    if (route := route_of(call)) is None:
        return None
    requirements = {"x": Requirement(VECTOR_BYTES, lambda x: x)}
    for layer in (*calls.first_layers(call), "down"):
        grain = grain_of(calls.matrix(call, layer).scales.shape[2])
        requirements[f"{layer}_codes"] = Requirement(code_alignment(grain), lambda codes: codes)
        requirements[f"{layer}_scales"] = Requirement(grain, lambda scales: scales)
    if isinstance(route, Gemvs):
        return ensure_layout(call, requirements, partial(_plan_gemvs, route))
    return ensure_layout(call, requirements | {"indices": Requirement(1)}, partial(_plan_gemms, route))
