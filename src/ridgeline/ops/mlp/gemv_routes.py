"""How the fused GEMV of a decoding step divides its shared memory between the rows of x and the weights' pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from ridgeline.runtime.device import HOPPER, Gpu
from ridgeline.runtime.launch import ceil_div

TILE_ROWS = 16
MOST_ROWS = 8  # the columns of an MMA
_WARPS = 8
_STAGES = (5, 4, 3, 2)
_WIDEST_NORM = 8192  # values that a CTA holds in registers
_RESERVED_BYTES = 1024  # that the driver adds to each CTA's
_FLOAT_BYTES, _HALF_BYTES, _ROW_PADDING_BYTES = 4, 2, 64
# By whether the weights are NVFP4:
_STEP = {False: 64, True: 256}  # values of K
_MULTIPLE = {False: 8, True: 64}  # of K, so that each copy of weights or scales is whole
_STAGE_BYTES = {False: 2048, True: 2304}
_TRIGGER, _CTAS, _SHARE = 0, 1, 2


@dataclass(frozen=True)
class Route:
    warps: int
    stages: int
    shared_bytes: int
    trigger: int = 0
    ctas: int = 1


def choose(gpu: Gpu, rows: int, inputs: int, packed: bool, normalises: bool) -> Route | None:
    if not 0 < rows <= MOST_ROWS or inputs % _MULTIPLE[packed] or (normalises and inputs > _WIDEST_NORM):
        return None
    x_bytes = ceil_div(inputs, _STEP[packed]) * _STEP[packed] * _HALF_BYTES + _ROW_PADDING_BYTES
    taken = rows * x_bytes + 2 * _WARPS * _FLOAT_BYTES * (1 + rows * TILE_ROWS)
    # With PDL, half of an SM is left for the next launch if that can be.
    half = (gpu.shared_bytes + _RESERVED_BYTES) // _SHARE - _RESERVED_BYTES
    budgets = (half, gpu.shared_bytes) if gpu.architecture >= HOPPER else (gpu.shared_bytes,)
    fitting = (
        Route(_WARPS, stages, shared, _TRIGGER, _CTAS)
        for shared, stages in product(budgets, _STAGES)
        if taken + stages * _WARPS * _STAGE_BYTES[packed] <= shared
    )
    return next(fitting, None)
