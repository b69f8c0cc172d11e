"""How the fused GEMV of a decoding step divides its shared memory between the rows of x and the weights' pipeline."""

from __future__ import annotations

from dataclasses import dataclass

from ridgeline.runtime.device import Gpu
from ridgeline.runtime.launch import VECTOR_BYTES, ceil_div

TILE_ROWS = 16
_MOST_ROWS = 8  # the columns of an MMA
_SPARSE_ROWS = 2
_WARPS = 8
_STAGES = (5, 4, 3, 2)
_WIDEST_NORM = 8192  # values that a CTA holds in registers
_RESERVED_BYTES = 1024  # that the driver adds to each CTA's
_SPARE_BYTES = 4096  # of an SM, so that the small kernel that follows can start beside this one
_HALF_BYTES, _ROW_PADDING_BYTES = 2, 64
# By whether the weights are NVFP4:
_STEP = {False: 64, True: 256}  # values of K
_MULTIPLE = {False: 8, True: 64}  # of K, so that each copy of weights or scales is whole
_STAGE_BYTES = {False: 2048, True: 2304}
_TRIGGER, _CTAS, _SHARE = 0, 2, 2


@dataclass(frozen=True)
class Route:
    warps: int
    stages: int
    blocks_per_sm: int
    shared_bytes: int
    sparse_columns: bool
    trigger: int = 0
    ctas: int = 1


def choose(gpu: Gpu, rows: int, inputs: int, packed: bool, normalises: bool) -> Route | None:
    if not 0 < rows <= _MOST_ROWS or inputs % _MULTIPLE[packed] or (normalises and inputs > _WIDEST_NORM):
        return None
    x_bytes = ceil_div(inputs, _STEP[packed]) * _STEP[packed] * _HALF_BYTES + _ROW_PADDING_BYTES
    taken = rows * x_bytes + 16 * _WARPS * TILE_ROWS * 4 + _STEP[packed] * _HALF_BYTES + 8 * VECTOR_BYTES
    for blocks in range(_SHARE, 0, -1):
        shared = (gpu.shared_bytes + _RESERVED_BYTES - _SPARE_BYTES) // blocks // 128 * 128 - _RESERVED_BYTES
        for stages in _STAGES:
            if taken + stages * _WARPS * _STAGE_BYTES[packed] <= shared:
                return Route(
                    _WARPS, stages, blocks, shared, packed and rows <= _SPARSE_ROWS, _TRIGGER, min(_CTAS, blocks)
                )
    return None
