"""Plan launches of fused_gemv.cu."""

from __future__ import annotations

import struct
from functools import cache
from pathlib import Path
from typing import Any, cast

from ridgeline.ops.mlp import calls, gemv_routes
from ridgeline.ops.mlp.calls import UNGATED, GemvCall
from ridgeline.ops.mlp.gemv_routes import TILE_ROWS, WARPS, Route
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


@cache
def kernel_for(
    route: Route, element: str, stream: str, output: str, format: str, activation: int, stores_normed: bool = False
) -> Kernel:
    gated, packed, is_fp8 = activation != UNGATED, format == "nvfp4", format == "fp8"
    macros: dict[str, Any] = {"ELEMENT": element, "STREAM": stream, "OUTPUT": output, "PACKED": packed, "FP8": is_fp8}
    macros |= {"GATED": gated, "ACTIVATION": max(activation, 0), "WARPS": WARPS, "STAGES": route.stages}
    macros |= {"NORMALISES": route.normalises, "STORES_NORMED": stores_normed, "BURST": route.burst}
    macros |= {"BLOCKS_PER_SM": route.blocks_per_sm}
    source, name = (
        Path(__file__).with_suffix(".cu"),
        kernel_name("fused_gemv", element, nvfp4=packed, fp8=is_fp8, gated=gated),
    )
    return Kernel(source, WARPS * WARP, route.shared_bytes, name=name, **macros, PDL=1)


def route_of(call: GemvCall) -> Route | None:
    """Return None unless the kernel takes the call as its weights lie, since a copy of them would cost more."""
    matrices, element = calls.matrices_of(call), calls.element_of(call)
    format, (rows, inputs) = matrices[0].format, call.x.shape
    wide = [part for matrix in matrices for part in matrix[:2] if part is not None]
    small = [part for part in (call.norm, *(matrix.bias for matrix in matrices)) if part is not None]
    if call.want_normed and format != "dense":  # the others would spill, and a router is seldom quantised
        return None
    if element.itemsize != 2 or any(part.dtype != element for part in small):
        return None
    if any(matrix.format != format or len(matrix.weight) < TILE_ROWS or inputs == 0 for matrix in matrices):
        return None
    if not all(part.is_contiguous() and part.data_ptr() % VECTOR_BYTES == 0 for part in wide + small):
        return None
    return gemv_routes.choose(devices.gpu(call.x.device), rows, inputs, format, call.norm is not None)


def _plan(call: GemvCall) -> Implementation:
    results, matrices, route = calls.gemv_results(call), calls.matrices_of(call), cast(Route, route_of(call))
    planner, gated = Planner(call, results), call.activation != UNGATED
    fields: list[Field] = [*map(planner.array, ("x", "norm", "residual", "y", "normed"))]
    tiles = first_output = 0
    for i in range(calls.GEMV_MATRICES):
        outputs = len(matrices[i].weight) if i < len(matrices) else 0
        fields += [planner.array(f"weight{i}"), planner.array(f"scales{i}")]
        fields += [planner.array(f"global_scale{i}", lambda scale, n=outputs: scale.view(-1).expand(n))]  # type: ignore[misc]
        fields += [planner.array(f"bias{i}"), integers(tiles, first_output, outputs)]
        if not gated:
            tiles, first_output = tiles + ceil_div(outputs, TILE_ROWS), first_output + outputs
    if gated:
        tiles = ceil_div(2 * len(call.weight0), TILE_ROWS)
    ctas = route.ctas(devices.gpu(call.x.device), tiles, call.x.shape[1])
    element, stream, output = (
        ELEMENT_NAMES[each] for each in (calls.element_of(call), call.x.dtype, results["y"].dtype)
    )
    planner.launch(
        kernel_for(route, element, stream, output, matrices[0].format, call.activation, call.want_normed),
        ctas,
        *fields,
        divisor(len(call.x)) + integers(call.x.shape[1], tiles, ctas, call.eps_outside) + struct.pack("d", call.eps),
    )
    return planner.plan()


def plan(call: GemvCall) -> Implementation:
    return ensure_layout(call, {"x": Requirement(VECTOR_BYTES, as_rows=lambda x: x)}, _plan)
