"""Plan launches of one matrix's GEMMs and GEMVs."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ridgeline.ops.nvfp4 import calls, routes
from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES, SCALE_DTYPE, GatedCall, GemvCall, LinearCall
from ridgeline.ops.nvfp4.kernels import fp4_hardware, grouped
from ridgeline.ops.nvfp4.routes import WARPGROUP_STEP, Gemv, GroupedGemm, Route, WgmmaGemm
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import (
    ELEMENT_DTYPES,
    ELEMENT_NAMES,
    VECTOR_BYTES,
    Kernel,
    Planner,
    ceil_div,
    divisor,
    integers,
    kernel_name,
)
from ridgeline.runtime.layouts import as_rows
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation

_HERE = Path(__file__).parent
_GRAINS = (16, 4, 1)


@cache
def kernel_for(
    route: Route,
    element: str,
    grain: int,
    activation: int | None = None,
    launches_dependents: bool = True,
    in_hardware: bool = False,
) -> Kernel:
    """With an activation, the kernel takes two matrices."""
    sizes = {name.upper(): value for name, value in asdict(route).items()}
    if activation is not None and element == "f32" and grain == 1:
        sizes["BLOCKS_PER_SM"] = 1  # or it would spill
    options = {"GRAIN": grain, "PDL": 1, "ARCHITECTURE_SPECIFIC": isinstance(route, WgmmaGemm)}
    options |= {
        "MATRICES": 1 if activation is None else 2,
        "ACTIVATION": activation or 0,
        "LAUNCHES_DEPENDENTS": launches_dependents,
        **fp4_hardware.macros(in_hardware),
    }
    shared_bytes = route.shared_bytes(4 if element == "f32" else 2)
    return Kernel(
        _HERE / f"{route.name}.cu",
        route.threads,
        shared_bytes,
        name=kernel_name("nvfp4", route.name, element, gate_up=activation is not None, cvt=in_hardware),
        INPUT=element,
        **sizes,
        **options,
    )


def grain_of(blocks: int) -> int:
    return next(grain for grain in _GRAINS if blocks % grain == 0)


def code_alignment(grain: int) -> int:
    return min(grain * BLOCK_BYTES, VECTOR_BYTES)


def parts_of(x: Tensor, scales: Tensor, matrices: int = 1) -> list[tuple[Route, int]]:
    """Return each route with its rows, or none where the weights are to be expanded instead."""
    if x.numel() == 0 or scales.numel() == 0:
        return []
    outputs, blocks = scales.shape
    sizes = (x.shape[:-1].numel(), matrices * outputs, blocks)
    return routes.choose_parts(devices.gpu(x.device), *sizes, x.element_size(), matrices)


def _planner(route: Route, call: LinearCall | GatedCall, rows: int) -> Planner:
    """If the route needs that, it has begun by putting the first rows of the activations into `arranged`."""
    results, width, scratch = calls.linear_results(call), call.x.shape[-1], {}
    if isinstance(route, WgmmaGemm):
        steps = ceil_div(width, WARPGROUP_STEP * route.k_groups) * route.k_groups
        scratch["arranged"] = call.x.new_empty((ceil_div(rows, route.rows), steps, route.rows * WARPGROUP_STEP))
    elif isinstance(route, GroupedGemm):
        scratch["arranged"] = grouped.arranged_like(call.x, rows, width)
        if route.share:
            shape = (route.most_parts(width // BLOCK), rows, len(call.codes))
            scratch["parts"] = call.x.new_empty(shape, dtype=torch.float32).permute(1, 2, 0)
    planner = Planner(call, results, scratch)
    if scratch:
        grouped.arrange(planner, planner.array("x", as_rows), rows, width, scratch["arranged"])
    return planner


def _launch_grouped(planner: Planner, route: GroupedGemm, call: LinearCall | GatedCall, rows: int) -> None:
    (outputs, blocks), element, splits = call.scales.shape, ELEMENT_NAMES[call.x.dtype], route.share > 0
    sm_count, absent, y = devices.gpu(call.x.device).sm_count, planner.array("absent"), planner.array("y", as_rows)
    ctas, sizes = grouped.sizes(route, (rows, outputs, blocks), ceil_div(rows, route.rows), 1, sm_count)
    planner.launch(
        grouped.kernel_for(replace(route, share=0), element, "f32" if splits else element, grain_of(blocks)),
        ctas,
        *(planner.array("arranged"), absent, planner.array("codes"), planner.array("scales")),
        planner.array("global_scale", partial(calls.scale_of_rows, rows=outputs)),
        *((absent, planner.array("parts")) if splits else (planner.array("bias"), y)),
        sizes,
    )
    if splits:
        fields = planner.array("parts"), absent, absent, planner.array("bias", lambda bias: bias.expand(2, -1)), y
        grouped.combine(planner, fields, torch.float32, call.x.new_empty((rows, outputs), device="meta"), route, blocks)


def _prefixes(call: LinearCall | GatedCall) -> tuple[str, ...]:
    """Return what stands before the fields of each matrix."""
    return ("", "up_") if isinstance(call, GatedCall) else ("",)


def _launch(
    planner: Planner, route: Route, call: LinearCall | GatedCall, first_row: int, rows: int, in_hardware: bool
) -> None:
    def own_rows(tensor: Tensor) -> Tensor:
        return as_rows(tensor)[first_row:]

    outputs, blocks = call.scales.shape
    output_tiles = ceil_div(outputs * len(_prefixes(call)), route.outputs)
    row_tiles = ceil_div(rows, route.rows)
    views = {"codes": None, "scales": None, "global_scale": partial(calls.scale_of_rows, rows=outputs), "bias": None}
    activation = call.activation if isinstance(call, GatedCall) else None
    launches_dependents = activation is None or routes.can_overlap_down(
        devices.gpu(call.x.device), route, output_tiles * row_tiles
    )
    planner.launch(
        kernel_for(route, ELEMENT_NAMES[call.x.dtype], grain_of(blocks), activation, launches_dependents, in_hardware),
        output_tiles * row_tiles,
        planner.array("arranged") if isinstance(route, WgmmaGemm) else planner.array("x", own_rows),
        planner.array("x_scales"),
        *(planner.array(prefix + name, view) for prefix in _prefixes(call) for name, view in views.items()),
        planner.array("y", own_rows),
        integers(rows, outputs, blocks),
        divisor(output_tiles if isinstance(route, Gemv) else row_tiles),
    )


def _plan_linear(parts: list[tuple[Route, int]], in_hardware: bool, call: LinearCall | GatedCall) -> Implementation:
    (route, rows), first_row = parts[0], 0
    planner = _planner(route, call, rows)
    for route, rows in parts:
        if isinstance(route, GroupedGemm):
            _launch_grouped(planner, route, call, rows)
        else:
            _launch(planner, route, call, first_row, rows, in_hardware and isinstance(route, Gemv))
        first_row += rows
    return planner.plan()


def plan_linear(call: LinearCall | GatedCall) -> Implementation | None:
    """Return None where the weights are to be expanded instead."""
    if call.transposed or not (parts := parts_of(call.x, call.scales, len(_prefixes(call)))):
        return None
    grain = grain_of(call.scales.shape[1])
    requirements = {"x": Requirement(VECTOR_BYTES, as_rows)}
    for prefix in _prefixes(call):
        requirements |= {
            f"{prefix}codes": Requirement(code_alignment(grain), as_rows),
            f"{prefix}scales": Requirement(grain, as_rows),
        }
    has_gemv = any(isinstance(route, Gemv) for route, _ in parts)
    in_hardware = has_gemv and gemv_uses_hardware(ELEMENT_NAMES[call.x.dtype], call.x.device)
    return ensure_layout(call, requirements, partial(_plan_linear, parts, in_hardware))


def _by_matrix(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1)


def _with_k_contiguous(tensor: Tensor) -> Tensor:
    return _by_matrix(tensor).clone(memory_format=torch.contiguous_format).permute(1, 2, 0)


def _plan_gemv(in_place: bool, in_hardware: bool, call: GemvCall) -> Implementation:
    planner, (outputs, blocks, matrices) = Planner(call, {} if in_place else calls.gemv_results(call)), call.sfa.shape
    route = routes.choose_gemv(devices.gpu(call.a.device), outputs * matrices, blocks)
    tiles = ceil_div(outputs, route.outputs)
    planner.launch(
        kernel_for(route, "fp4", grain_of(blocks), in_hardware=in_hardware),
        tiles * matrices,
        *(planner.array(name, lambda vectors: vectors[0].T) for name in ("b", "sfb")),
        *map(planner.array, ("a", "sfa", "global_scale", "bias")),
        planner.array("out" if in_place else "y", lambda y: y[:, 0].T),
        integers(1, outputs, blocks),
        divisor(tiles),
    )
    return planner.plan()


def plan_gemv(call: GemvCall, updates: tuple[str, ...]) -> Implementation:
    grain = grain_of(call.sfa.shape[1])
    alignments = {"a": code_alignment(grain), "sfa": grain, "b": BLOCK_BYTES, "sfb": 1}
    requirements = {
        name: Requirement(alignment, _by_matrix, _with_k_contiguous) for name, alignment in alignments.items()
    }
    return ensure_layout(
        call, requirements, partial(_plan_gemv, bool(updates), gemv_uses_hardware("fp4", call.a.device))
    )


def _trial(element: str, device: torch.device, in_hardware: bool) -> list[Tensor]:
    """The values have so few bits that their sums are exact in any order."""
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(0), device="cpu")
    outputs, blocks = 48, 64
    codes = draw(256, (outputs + 1, blocks * BLOCK_BYTES)).to(device, torch.uint8)
    scales = (draw(1, 4, (outputs + 1, blocks)).float() / 2).to(device, SCALE_DTYPE)
    if element == "fp4":
        packed = GemvCall(codes[1:, :, None], codes[:1, :, None], scales[1:, :, None], scales[:1, :, None], None)
        return _plan_gemv(False, in_hardware, packed)(packed)
    x = draw(-3, 4, (1, blocks * BLOCK))
    x[:, x.shape[1] // 2 :] *= 4  # so that each warp has to scale its sums again
    unit = torch.ones((), device=device, dtype=torch.float32)
    call = LinearCall(x.to(device, ELEMENT_DTYPES[element]), codes[1:], scales[1:], unit, None, False)
    return _plan_linear([(routes.choose_gemv(devices.gpu(device), outputs, 1), 1)], in_hardware, call)(call)


def gemv_uses_hardware(element: str, device: torch.device) -> bool:
    return fp4_hardware.is_trusted("The NVFP4 GEMV", _trial, element, device)
