"""How the fused GEMV of a decoding step divides its shared memory between the rows of x and the weights' pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ridgeline.runtime.device import RESERVED_BYTES, Gpu
from ridgeline.runtime.launch import FRAGMENT, WARP, ceil_div

TILE_ROWS, WARPS = 16, 8
_MOST_ROWS, _GROUP = 8, 16  # as in fused_gemv.cu
_WIDEST_NORM = 8192  # values that a CTA holds in registers
_LONGEST_BURST = 8
_SPARE_BYTES = 4096  # of an SM, so that the small kernel that follows can start beside this one
_FLOAT_BYTES, _HALF_BYTES, _ROW_PADDING_BYTES = 4, 2, 64
_SMALL_WEIGHTS = 2**21  # values


class _Format(NamedTuple):
    most_rows: int  # beyond which a norm and a GEMM of their own are as fast
    step: int  # values of K
    multiple: int  # of K, so that each copy of weights or scales is whole
    stage_bytes: int
    stages: tuple[int, ...]  # the best first. A deeper pipeline only delays the start of NVFP4's arithmetic.


_FORMATS = {
    "dense": _Format(4, 64, 8, 2048, (5, 4, 3, 2)),
    "fp8": _Format(_MOST_ROWS, 128, 16, 2048, (4, 3, 2)),  # for more rows its weights have to be expanded
    "nvfp4": _Format(2, 256, 64, 2304, (2,)),
}


@dataclass(frozen=True)
class Route:
    """A launch takes all of each SM's shared memory. If it left room, the next launch's CTAs would lie unevenly."""

    stages: int
    blocks_per_sm: int
    shared_bytes: int
    burst: int  # vectors of x that a thread holds
    normalises: bool

    def ctas(self, gpu: Gpu, tiles: int, inputs: int) -> int:
        """A small matrix is bound by latency, and does leave room, so that the launches after it can start early."""
        is_small = tiles * TILE_ROWS * inputs <= _SMALL_WEIGHTS
        return min(tiles, gpu.sm_count * (1 if is_small else self.blocks_per_sm))


def choose(gpu: Gpu, rows: int, inputs: int, format: str, normalises: bool) -> Route | None:
    kind = _FORMATS[format]
    if not 0 < rows <= kind.most_rows or inputs % kind.multiple or (normalises and inputs > _WIDEST_NORM):
        return None
    x_bytes = ceil_div(inputs, kind.step) * kind.step * _HALF_BYTES + _ROW_PADDING_BYTES
    taken = rows * x_bytes + (_GROUP * TILE_ROWS + _MOST_ROWS) * WARPS * _FLOAT_BYTES + kind.step * _HALF_BYTES
    burst = min(ceil_div(inputs, WARPS * WARP * FRAGMENT), _LONGEST_BURST)
    for blocks in (2, 1):
        shared = (gpu.shared_bytes + RESERVED_BYTES - _SPARE_BYTES) // blocks - RESERVED_BYTES
        for stages in kind.stages:
            if taken + stages * WARPS * kind.stage_bytes <= shared:
                return Route(stages, blocks, shared, burst, normalises)
    return None
