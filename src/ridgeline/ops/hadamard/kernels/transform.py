"""Plan launches of transform.cu."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.ops.hadamard import calls, matrices, routes
from ridgeline.ops.hadamard.calls import HadamardCall
from ridgeline.ops.hadamard.phases import Pass, Prefetch
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import (
    ELEMENT_NAMES,
    VECTOR_BYTES,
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

LONGEST_ROW = 2**30  # a Divisor takes numbers below 2^31
_SOURCE = Path(__file__).with_name("transform.cu")


class Options(NamedTuple):
    inverse: bool = False
    sign_bytes: int = 0
    gaps: bool = False  # between the input's rows

    @property
    def is_plain(self) -> bool:
        return not (self.sign_bytes or self.gaps)


def _masks(sets: Iterable[Iterable[int]]) -> str:
    return ",".join(str(sum(1 << bit for bit in bits)) for bits in sets)


@cache
def _kernel(work: Pass, source: str, target: str, options: Options) -> Kernel:
    phases, core = work.phases, matrices.core(work.order, options.inverse)
    parameters: dict[str, int | str] = {
        "INPUT": source,
        "OUTPUT": target,
        "ORDER": work.order,
        "POWER": work.power,
        "CORE_ROWS": _masks([i for i, entry in enumerate(row) if entry < 0] for row in core),
        "TILE": work.tile,
        "THREADS": work.threads,
        "BLOCKS_PER_SM": work.blocks_per_sm,
        "PREFETCH": work.prefetch.name,
        "HELD_BITS": _masks(phase.held for phase in phases),
        "MIXED_BITS": _masks(map(phase.held.index, phase.mixed) for phase in phases),
        "MIXED_LANES": work.mixed_lanes,
        "CORE_PHASE": next((i for i, phase in enumerate(phases) if phase.has_core), 0),
        "ROW_PADDING": work.row_padding,
        "GAPS": options.gaps,
        "SIGN_BYTES": options.sign_bytes,
        "SIGNS_LAST": options.inverse and options.sign_bytes > 0,
    }
    return Kernel(
        _SOURCE,
        work.threads,
        work.shared_bytes,
        name=kernel_name("hadamard", str(work.order << work.power), source, signs=options.sign_bytes > 0),
        **parameters,
        PDL=1,
    )


def kernels_for(route: tuple[Pass, ...], element: str, options: Options) -> list[Kernel]:
    if len(route) == 1:
        return [_kernel(route[0], element, element, options)]
    inverse, sign_bytes, gaps = options
    return [
        _kernel(route[0], element, "f32", Options(False, 0 if inverse else sign_bytes, gaps)),
        _kernel(route[1], "f32", element, Options(inverse, sign_bytes if inverse else 0)),
    ]


def _rows(x: Tensor) -> Tensor:
    """View `x` as a matrix whose rows are its longest dense runs, or raise RuntimeError."""
    length = x.shape[-1]
    for size, stride in zip(x.shape[-2::-1], x.stride()[-2::-1], strict=True):
        if size > 1 and stride != length:
            break
        length *= size
    if LONGEST_ROW < length < x.numel():
        raise RuntimeError("the lines are too long")
    return x.view(-1, length)


def _describe(planner: Planner, name: str, pitch: int = 0, length: int = 1) -> list[Field]:
    """Pack an operand as `Rows`."""
    return [planner.array(name, lambda tensor: tensor.as_strided((1,), (1,))), integers(pitch), divisor(length)]


def _plan(call: HadamardCall) -> Implementation:
    x, size, rows, gpu = call.x, calls.size_of(call), _rows(call.x), devices.gpu(call.x.device)
    options = Options(call.inverse, 0 if call.signs is None else call.signs.element_size(), len(rows) > 1)
    route = routes.choose(gpu, size, x.element_size(), options.is_plain)
    step = x.numel() if len(route) == 1 else min(routes.chunk(size), x.numel())
    scratch = {"between": x.new_empty(step, dtype=torch.float32)} if len(route) > 1 else {}
    planner = Planner(call, calls.results(call), scratch)
    source = _describe(planner, "x", rows.stride(0), rows.shape[1]) if options.gaps else _describe(planner, "x")
    between, target = _describe(planner, "between"), _describe(planner, "y")
    signs = _describe(planner, "signs", length=1 if call.signs is None else len(call.signs))
    first_scale, last_scale = calls.split_scale(call.scale, size, x.dtype)

    for start in range(0, x.numel(), step):
        count = min(step, x.numel() - start)
        for work, kernel in zip(route, kernels_for(route, ELEMENT_NAMES[x.dtype], options), strict=True):
            is_first, is_last = work is route[0], work is route[-1]
            blocks, wave = ceil_div(count, work.tile) * work.parts, work.blocks_per_sm * gpu.sm_count
            planner.launch(
                kernel,
                min(blocks, wave) if work.prefetch is Prefetch.REGISTERS else blocks,
                *(source if is_first else between),
                *(target if is_last else between),
                *signs,
                integers(start if is_first else 0, start if is_last else 0, count, wave),
                struct.pack("2f", first_scale if is_first else 1, last_scale if is_last else 1),
            )
    return planner.plan()


def signs_requirement(signs: Tensor | None) -> Requirement:
    """No kernel reads signs of eight bytes, so those are always copied."""
    is_narrow = signs is None or signs.element_size() <= torch.float32.itemsize
    return Requirement(VECTOR_BYTES if is_narrow else None, copy=lambda signs: signs.signbit().view(torch.int8).neg_())


def plan(call: HadamardCall) -> Implementation:
    if call.x.numel() == 0:
        return Planner(call, calls.results(call)).plan()
    size = calls.size_of(call)
    if size == 1 and call.signs is None:  # the kernel would move one value at a time
        return lambda call: [torch.mul(call.x, 1.0 if call.scale is None else call.scale, out=calls.results(call)["y"])]
    alignment = min(VECTOR_BYTES, (size & -size) * call.x.element_size())
    return ensure_layout(call, {"x": Requirement(alignment, _rows), "signs": signs_requirement(call.signs)}, _plan)
