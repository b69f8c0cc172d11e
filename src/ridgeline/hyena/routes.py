"""Pure functions from a shape and a card to a route and its tile sizes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from ridgeline.runtime.device import Card
from ridgeline.runtime.launch import ceil_div

# These three mirror tile.cuh and columns.cu.
CHUNK = 16
TILE = 256
MAX_SHORT_TAPS = 4

MAX_MODES = 64
# Compiled sizes, in blocks of 16 lags or modes. Other filters are padded up to one of these.
FIR_BLOCKS = (2, 3, 5, 9, 17)
MODAL_BLOCKS = (1, 2, 4)


@dataclass(frozen=True)
class Route:
    name: str  # "rows", "columns" or "step"
    blocks: int = 0
    warps: int = 4
    warp_channels: int = 1
    stages: int = 2
    burst: int = 1  # tiles that a stage of the rows kernel holds
    resident_blocks: int = 1  # thread blocks that a multiprocessor should fit; this caps the registers
    segments: int = 1  # parts that each sequence is cut into
    lanes: int = 0  # of the step kernel, for each channel
    paired: bool = False
    hint: int = 0

    @property
    def band(self) -> int:
        return self.warps * self.warp_channels


def max_taps(itemsize: int) -> int:
    """Return the longest filter whose Toeplitz blocks fit in registers. Longer ones go through the FFT."""
    return CHUNK * (FIR_BLOCKS[-1 if itemsize == 2 else -2] - 1) + 1


def shared_bytes(route: Route, element: str, modal: bool, short_taps: int) -> int:
    """Return the size of `Shared` in rows.cu or columns.cu; the compiler checks that it is enough."""
    itemsize = 4 if element == "f32" else 2
    scratch = 4 * CHUNK * (13 * route.blocks + 2 if modal else route.blocks + 1)
    if route.name == "rows":
        total = route.warps * (route.stages * route.burst * 3 * TILE * itemsize + scratch)
    else:
        rows, run = TILE + max(short_taps - 1, 0), 4 * route.warp_channels
        exchange = TILE * (2 if element == "bf16" else 4) + 16
        total = route.band * (route.stages * (rows + rows // run) * 3 * itemsize + exchange + scratch)
    return 128 * ceil_div(total, 128)


@lru_cache(maxsize=4096)
def choose(
    card: Card, element: str, channel_last: bool, modal: bool, size: int, sequences: int, channels: int, length: int
) -> Route:
    """Choose the route of a filter with `size` taps or modes. `length` is that of an average sequence."""
    if modal:
        blocks = next(b for b in MODAL_BLOCKS if size <= b * CHUNK)
    else:
        blocks = next(b for b in FIR_BLOCKS if size <= (b - 1) * CHUNK + 1)
    if channel_last:
        return Route("columns", blocks, warps=8, warp_channels=1)
    return replace(Route("rows", blocks, warps=1, stages=3), segments=1)


@lru_cache(maxsize=256)
def choose_step(size: int) -> Route:
    return Route("step", lanes=8 if size <= 8 else 16 if size <= 16 else 32)


@dataclass(frozen=True)
class FftRoute:
    """Overlap-save: each window of `size` steps gives `hop` results after `overlap` wrapped ones."""

    size: int
    overlap: int
    hop: int
    slab_channels: int
    slab_windows: int
    filter_rows: int


MIN_WINDOW = 4096
WINDOW_PER_TAP = 8
MIN_SLAB = 2**22


def round_up(count: int) -> int:
    """Round to 4, 5, 6 or 8 times a power of two: cuFFT is quick on these, and its plans stay few."""
    if count <= 4:
        return count
    unit = 1 << (count - 1).bit_length() - 3
    return next(factor * unit for factor in (4, 5, 6, 8) if factor * unit >= count)


def _power_below(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


@lru_cache(maxsize=4096)
def choose_fft(batch: int, channels: int, length: int, groups: int, taps: int, itemsize: int) -> FftRoute:
    taps = min(taps, length)
    whole = round_up(max(length + taps - 1, 64))
    size = max(MIN_WINDOW, 2 * _power_below(WINDOW_PER_TAP * taps - 1))
    if whole <= size:
        size, overlap, hop = whole, 0, length
    else:
        overlap = 64 * ceil_div(taps - 1, 64)  # keeps the windows aligned
        hop = size - overlap

    # Up to four fp32 slabs are alive at once, and should stay within a quarter of the output.
    slab = max(MIN_SLAB, batch * channels * length * itemsize // 64)
    rows = _power_below(slab // size)
    slab_channels = min(rows, round_up(channels))
    windows = batch * ceil_div(length, hop)
    slab_windows = min(_power_below(rows // slab_channels), 2 * _power_below(windows - 1) if windows > 1 else 1)
    spanned = ceil_div(slab_channels - 1, channels // groups) + 1
    return FftRoute(size, overlap, hop, slab_channels, slab_windows, min(slab_channels, round_up(min(spanned, groups))))
