"""Launches of grouped_gemm.cu, with arrange.cu before it and combine.cu after it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.nvfp4.routes import WARPGROUP_STEP, GroupedGemm
from ridgeline.runtime.launch import (
    ELEMENT_NAMES,
    FRAGMENT,
    VECTOR_BYTES,
    Field,
    Kernel,
    Planner,
    ceil_div,
    divisor,
    integers,
    kernel_name,
)

_HERE = Path(__file__).parent
ROW_ALIGNMENT = 8  # of the activations' tiles
_SMALL_THREADS, _ARRANGE_VALUES = 128, 32  # the second for each thread

ARRANGE = Kernel(_HERE / "arrange.cu", _SMALL_THREADS, name=kernel_name("nvfp4_arrange"), THREADS=_SMALL_THREADS, PDL=1)


@cache
def kernel_for(
    route: GroupedGemm, element: str, output: str, grain: int, matrices: int = 1, activation: int | None = None
) -> Kernel:
    activates = activation is not None
    macros: dict[str, Any] = {"INPUT": element, "OUTPUT": output, "MATRICES": matrices, "GRAIN": grain}
    macros |= {"ACTIVATES": activates, "ACTIVATION": activation or 0, "ROWS": route.rows, "STAGES": route.stages}
    macros |= {"USES_WGMMA": route.uses_wgmma, "ARCHITECTURE_SPECIFIC": route.uses_wgmma}
    name = kernel_name("nvfp4", route.name, element, up=activates, gate=matrices > 1, split=output != element)
    return Kernel(_HERE / "grouped_gemm.cu", route.threads, route.shared_bytes(), name=name, **macros, PDL=1)


@cache
def combine_kernel(term: str, output: str) -> Kernel:
    name = kernel_name("combine", term, output)
    return Kernel(
        _HERE / "combine.cu", _SMALL_THREADS, name=name, TERM=term, OUTPUT=output, THREADS=_SMALL_THREADS, PDL=1
    )


def arranged_like(x: Tensor, rows: int, width: int) -> Tensor:
    """Return `(tile of rows, step, value)`, in which the rows of a step are adjacent."""
    shape = (ceil_div(width, WARPGROUP_STEP), ceil_div(rows, ROW_ALIGNMENT), ROW_ALIGNMENT * WARPGROUP_STEP)
    return x.new_empty(shape).transpose(0, 1)


def arrange(planner: Planner, x: Field, rows: int, width: int, arranged: Tensor) -> None:
    """Fill the operand `arranged`, from the rows that the operand `sources` names if there is one."""
    threads = arranged.numel() // _ARRANGE_VALUES
    planner.launch(
        ARRANGE,
        ceil_div(threads, _SMALL_THREADS),
        *(x, planner.array("sources"), planner.array("arranged")),
        integers(rows, width // FRAGMENT, threads),
        *map(divisor, (arranged.shape[2] // WARPGROUP_STEP, arranged.shape[1])),
    )


def sizes(route: GroupedGemm, shape: Sequence[int], row_tiles: int, matrices: int, sm_count: int) -> tuple[int, bytes]:
    """Return the CTAs and the last of the GEMM's parameters. `shape` is its rows, outputs and blocks."""
    rows, outputs, blocks = shape
    output_tiles, steps = ceil_div(outputs * matrices, route.outputs), route.steps(blocks)
    tiles = row_tiles * output_tiles
    ctas = ceil_div(tiles * steps, route.share) if route.share else min(tiles, sm_count)
    numbers = integers(*shape, row_tiles, route.tile_rows(rows), ctas)
    return ctas, numbers + b"".join(map(divisor, (output_tiles, steps, route.share)))


def combine(
    planner: Planner,
    fields: Sequence[Field],
    term: torch.dtype,
    y: Tensor,
    route: GroupedGemm,
    blocks: int = 0,
    top_k: int = 0,
) -> None:
    """`fields` are the kernel's arrays, and `y` is like its result. The terms are `top_k`, or the parts of `blocks`."""
    (rows, outputs), values = y.shape, VECTOR_BYTES // term.itemsize  # the last of a thread
    threads = rows * outputs // values
    planner.launch(
        combine_kernel(ELEMENT_NAMES[term], ELEMENT_NAMES[y.dtype]),
        ceil_div(threads, _SMALL_THREADS),
        *fields,
        integers(top_k, threads, ceil_div(outputs, route.outputs), route.steps(blocks)),
        *map(divisor, (outputs // values, route.tile_rows(rows), route.share)),
    )
