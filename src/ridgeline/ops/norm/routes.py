"""How a thread block holds rows of a given width."""

from __future__ import annotations

from dataclasses import dataclass

from ridgeline.runtime.device import ADA, Gpu
from ridgeline.runtime.launch import FRAGMENT, WARP, ceil_div, next_power_of_two

_FEWEST_THREADS = 128
_MOST_THREADS = 512  # on an SM in the backward pass, which leaves each 128 registers
_HELD = (2, 4, 6)
_FLOAT_BYTES = 4
# Rows that are no whole number of fragments take more registers, and rounding alone takes fewer.
WIDEST_RAGGED, WIDEST, WIDEST_TO_FP8 = (_MOST_THREADS * held * FRAGMENT for held in _HELD)
WIDEST_GATED = WIDEST_RAGGED  # its backward pass holds three rows


@dataclass(frozen=True)
class Route:
    lanes: int  # threads of a row
    held: int  # fragments of a thread
    whole: bool  # fragments move as vectors

    @property
    def rows(self) -> int:
        return max(_FEWEST_THREADS // self.lanes, 1)

    @property
    def threads(self) -> int:
        return self.lanes * self.rows

    @property
    def totals_bytes(self) -> int:
        return self.rows * ceil_div(self.lanes, WARP) * _FLOAT_BYTES

    @property
    def backward_shared_bytes(self) -> int:
        """Return the size of `Shared` in partial_sums.cuh."""
        return 4 * self.totals_bytes + self.threads * self.held * FRAGMENT * _FLOAT_BYTES

    @property
    def backward_blocks_per_sm(self) -> int:
        return _MOST_THREADS // self.threads


def why_no_kernel(width: int) -> str | None:
    if width <= (WIDEST_RAGGED if width % FRAGMENT else WIDEST):
        return None
    return f"the kernels take rows of up to {WIDEST_RAGGED} values, or {WIDEST} in multiples of {FRAGMENT}, got {width}"


def why_no_gated_kernel(width: int) -> str | None:
    if width <= (WIDEST_GATED // 2 if width % FRAGMENT else WIDEST_GATED):
        return None
    limits = f"{WIDEST_GATED // 2} values, or {WIDEST_GATED} in multiples of {FRAGMENT}"
    return f"the kernels take groups of up to {limits}, got {width}"


def why_no_fp8_kernel(width: int, widest: int, gpu: Gpu) -> str | None:
    if gpu.architecture < ADA:
        return f"FP8 needs sm_{ADA} or newer, and the GPU is sm_{gpu.architecture}"
    return None if width <= widest else f"the kernel takes rows of up to {widest} values, got {width}"


def choose(width: int) -> Route:
    """The number of rows plays no part, so it neither compiles anything nor changes a row's bits."""
    fragments = max(ceil_div(width, FRAGMENT), 1)
    held = next(held for held in _HELD if fragments <= held * _MOST_THREADS)
    lanes = ceil_div(fragments, held)
    return Route(
        next_power_of_two(lanes) if lanes < WARP else WARP * ceil_div(lanes, WARP), held, width % FRAGMENT == 0
    )
