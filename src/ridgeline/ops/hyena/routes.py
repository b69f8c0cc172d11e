"""Pure functions from a shape and a GPU to a route and its tile sizes. The constants were measured on an H200."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ridgeline.runtime.device import BLACKWELL, Gpu
from ridgeline.runtime.launch import VECTOR_BYTES, WARP, ceil_div

# These mirror tile.cuh and channel_tile.cuh.
CHUNK = 16
TILE = 256
MAX_SHORT_TAPS = 4
TERMS = {"bf16": 1, "f16": 2, "f32": 3}

# Compiled sizes, in blocks of 16 lags or modes. Other filters are padded up to one of these.
FIR_BLOCKS = (2, 3, 5, 9, 17)
MODAL_BLOCKS = (1, 2, 3, 4)
MAX_MODES = CHUNK * MODAL_BLOCKS[-1]

MEASURED_ARCHITECTURE = 90
_TUNED = {(False, 2), (False, 9), (True, 1)}  # (modal, blocks): 7 taps, 128 taps and 16 modes
_OPTION_REGISTERS = 36  # what a fourth short tap or a short bias costs
_WIDE_REGISTERS = 110  # for several channels in each of 8 warps
_MAX_REGISTERS = 140  # for one
_WARPS_PER_SM = 16  # warps that keep an SM's share of the bandwidth busy
SHORT_SEQUENCE = 1024  # steps, below which preparing a filter for each sequence costs too much
BATCHED_STEP_THREADS = 64
_BATCHED_STEP_MODES, _BATCHED_STEP_TAPS, _BATCHED_STEP_CHANNELS = (4, 8, 16), 128, 1024
_BATCHES = (8, 32)
_VARLEN_MODAL_BLOCKS = 2
_BLACKWELL_VARLEN_REGISTERS, _SHIFTED_VARLEN_REGISTERS = 100, 90  # for taps behind a short filter; more spill
_STARVED_ROWS = 3  # with fewer on an SM, a modal filter gains from reading its input twice
_MIN_SEGMENT_TILES = 4
_START_TILES = 3  # what starting a CTA of the channel-last kernel costs
_TILE_COST = {32: 1.0, 16: 0.55, 8: 0.42}  # of that kernel, by channel tile


class Features(NamedTuple):
    """What a call needs compiled in, apart from its route."""

    element: str
    modal: bool
    gated: bool = True
    masked: bool = False
    short_taps: int = 0
    short_bias: bool = False
    triples: bool = False
    flipped: bool = False
    masks_input: bool = False
    valued: bool = True  # `fft_conv` has a gate without v
    shifted: bool = False  # the width or the pitch of channel-last rows is no whole number of vectors


class Shape(NamedTuple):
    sequences: int
    channels: int
    length: int  # of an average sequence
    size: int  # taps or modes


@dataclass(frozen=True)
class Route:
    name: str  # "time_contiguous", "channel_last" or "step"
    blocks: int  # of 16 lags or modes; in the step kernel, the taps or modes that a lane takes at once
    warps: int = 1
    warp_channels: int = 1
    stages: int = 2
    burst: int = 1  # tiles in a stage of the time-contiguous kernel
    blocks_per_sm: int = 1  # thread blocks that an SM should fit; this caps the registers
    lanes: int = 0  # of the step kernel, for each channel
    segments: int = 1  # parts that each sequence is cut into; a modal filter then takes two launches
    varlen: bool = False  # packed sequences take one pass; see varlen.cuh
    batch: int = 1  # sequences of a thread block, in the time-contiguous kernel

    @property
    def tile_channels(self) -> int:
        """Return the channels of a thread block."""
        return self.warps * (WARP // self.lanes if self.name == "step" else self.warp_channels)

    def grid(self, sequences: int, channels: int) -> int:
        return (
            (1 if self.varlen else ceil_div(sequences, self.batch))
            * self.segments
            * ceil_div(channels, self.tile_channels)
        )


def shared_bytes(route: Route, features: Features) -> int:
    """Return the size of `Shared` in time_contiguous.cu or channel_tile.cuh; the compiler checks that it is enough."""
    element, blocks = features.element, route.blocks
    itemsize = 4 if element == "f32" else 2
    scratch = 4 * CHUNK * (13 * blocks + 2 if features.modal else TERMS[element] * (blocks + 1)) + 16
    if route.name == "time_contiguous":
        slack = VECTOR_BYTES if route.batch > 1 else 0
        total = route.stages * route.burst * 3 * (TILE * itemsize + slack) + scratch
    else:
        rows, run = TILE + max(features.short_taps - 1, 0), 4 * route.warp_channels
        exchange = TILE * (2 if element == "bf16" else 4) + 16
        total = route.tile_channels * (route.stages * (rows + rows // run) * 3 * itemsize + exchange + scratch)
        if features.shifted:
            total += route.stages * rows * (1 if features.triples else 3) * VECTOR_BYTES
    return 128 * ceil_div(total, 128)


def _registers(features: Features, blocks: int, channels: int) -> int:
    """Estimate the registers that a warp's filters hold, beyond those of Evo 2's short filter."""
    terms = TERMS[features.element]
    extra = _OPTION_REGISTERS if _has_costly_options(features) else 0
    if features.modal:
        return extra + channels * (3 * terms + 8 * max(terms, 2) * blocks)
    return extra + 4 * terms * (blocks + channels - 1)


def blocks_for(features: Features, size: int) -> int | None:
    """Return the compiled size for this many taps or modes, or None if it would not fit in registers."""
    if features.modal:
        fitting = [blocks for blocks in MODAL_BLOCKS if size <= blocks * CHUNK]
    else:
        fitting = [blocks for blocks in FIR_BLOCKS if size <= (blocks - 1) * CHUNK + 1]
    if not fitting or features.short_taps > MAX_SHORT_TAPS or _registers(features, fitting[0], 1) > _MAX_REGISTERS:
        return None
    return fitting[0]


def _has_costly_options(features: Features) -> bool:
    return features.short_bias or features.short_taps == MAX_SHORT_TAPS


def is_tuned(gpu: Gpu, features: Features, blocks: int) -> bool:
    """Whether this is one of Evo 2's filters on the measured GPU, where 16 warps fit without spilling."""
    measured = gpu.architecture == MEASURED_ARCHITECTURE and features.element == "bf16"
    return measured and (features.modal, blocks) in _TUNED and not _has_costly_options(features)


def time_contiguous_route(gpu: Gpu, features: Features, blocks: int) -> Route:
    is_tuned_as_half = features.element == "f16" and is_tuned(gpu, features._replace(element="bf16"), blocks)
    blocks_per_sm = 16 if is_tuned(gpu, features, blocks) else 12 if is_tuned_as_half and not features.modal else 8
    return Route(
        "time_contiguous", blocks, stages=3, burst=1 if features.element == "f32" else 2, blocks_per_sm=blocks_per_sm
    )


def channel_last_routes(gpu: Gpu, features: Features, blocks: int) -> list[Route]:
    """Return a route for each channel tile that the GPU can hold, the widest first. The last is the general one."""
    found: dict[int, Route] = {}
    for warps, channels in ((16, 2), (8, 4), (16, 1), (8, 2)):
        route = Route("channel_last", blocks, warps, channels)
        roomy = warps == 8 and _registers(features, blocks, channels) <= _WIDE_REGISTERS
        if (roomy or is_tuned(gpu, features, blocks)) and shared_bytes(route, features) <= gpu.shared_bytes:
            found.setdefault(route.tile_channels, route)
    return [*found.values(), Route("channel_last", blocks, warps=8)]


def _row_segments(gpu: Gpu, modal: bool, blocks: int, shape: Shape) -> int:
    rows, tiles = shape.sequences * shape.channels, ceil_div(shape.length, TILE)
    to_fill = min(ceil_div(_WARPS_PER_SM * gpu.sm_count, rows), tiles // _MIN_SEGMENT_TILES)
    if modal:
        return to_fill if rows < _STARVED_ROWS * gpu.sm_count and to_fill > 2 else 1
    # Short segments keep neighbouring warps in the same pages, but each pays to set up its blocks.
    return max(to_fill, tiles // (8 if blocks == FIR_BLOCKS[0] else 8 * blocks), 1)


def _channel_last_cost(route: Route, gpu: Gpu, modal: bool, shape: Shape) -> float:
    waves = ceil_div(route.grid(shape.sequences, shape.channels), gpu.sm_count)
    tiles = ceil_div(ceil_div(shape.length, TILE), route.segments) + _START_TILES
    return waves * tiles * _TILE_COST[route.tile_channels] * (2 if modal and route.segments > 1 else 1)


def choose(gpu: Gpu, features: Features, channel_last: bool, shape: Shape) -> Route | None:
    """Return the route of a sequence, or None if no single kernel holds its filters."""
    modal, blocks = features.modal, blocks_for(features, shape.size)
    if blocks is None:
        return None
    if not channel_last:
        return replace(time_contiguous_route(gpu, features, blocks), segments=_row_segments(gpu, modal, blocks, shape))

    candidates = []
    for route in channel_last_routes(gpu, features, blocks):
        # Only as many segments as fill a whole number of waves are worth a look.
        filling = {waves * gpu.sm_count // route.grid(shape.sequences, shape.channels) for waves in (1, 2, 3, 4)}
        counts = {max(min(count, shape.length // TILE), 1) for count in filling}
        candidates += [replace(route, segments=count) for count in sorted({1, *counts})]
    return min(candidates, key=lambda route: _channel_last_cost(route, gpu, modal, shape))


def _crowded(route: Route) -> int:
    """Return the blocks of an SM that have the registers to take several sequences."""
    return {16: 12, 12: 8}.get(route.blocks_per_sm, route.blocks_per_sm)


def varlen(route: Route, gpu: Gpu, features: Features) -> Route | None:
    """Return the route that takes packed sequences as `route` takes one, or None. That takes more registers."""
    is_large = route.blocks > _VARLEN_MODAL_BLOCKS if features.modal else route.blocks == FIR_BLOCKS[-1]
    if is_large or (route.warp_channels > 2 and _has_costly_options(features)):
        return None
    most = _SHIFTED_VARLEN_REGISTERS if features.shifted else _BLACKWELL_VARLEN_REGISTERS
    is_heavy = _registers(features, route.blocks, route.warp_channels) > most
    if (gpu.architecture >= BLACKWELL or features.shifted) and is_heavy and features.short_taps and not features.modal:
        return None
    if features.gated and not features.valued:  # `fft_conv`, which has no packed sequences and would spill
        return None
    if features.modal and route.segments > 1:  # their aggregates know no boundaries
        return None
    if not features.modal and route.blocks > FIR_BLOCKS[0] and not (features.short_taps and route.warp_channels > 1):
        if route.warps > 8:
            route = replace(route, warps=8, warp_channels=route.tile_channels // 8)
        route = replace(route, blocks_per_sm=_crowded(route))
    return replace(route, varlen=True)


def batched(route: Route, gpu: Gpu, shape: Shape) -> Route:
    """Return the route that takes several time-contiguous sequences at once, if they are short and plenty."""
    rows, ctas = shape.sequences * shape.channels, _WARPS_PER_SM * gpu.sm_count
    filling = [batch for batch in _BATCHES if shape.sequences > 1 and rows >= batch * ctas]
    if route.name != "time_contiguous" or route.segments > 1 or shape.length > SHORT_SEQUENCE or not filling:
        return route
    if route.blocks == MODAL_BLOCKS[-1]:  # no register is left
        return route
    return replace(route, batch=filling[-1], blocks_per_sm=_crowded(route))


def choose_step(size: int) -> Route:
    lanes, slots = (4, 2) if size <= 8 else (8, 2) if size <= 16 else (WARP, 4)
    return Route("step", slots, warps=4, lanes=lanes)


def takes_batched_step(features: Features, shape: Shape) -> bool:
    """Whether a block's step has the form of Evo 2's, and enough channels in all to give each a thread."""
    is_usual = features.short_taps == 3 and features.triples
    is_usual &= not (features.short_bias or features.flipped or features.masked)
    fits = shape.size in _BATCHED_STEP_MODES if features.modal else 1 < shape.size <= _BATCHED_STEP_TAPS
    is_large = shape.sequences * shape.channels >= _BATCHED_STEP_CHANNELS
    return is_usual and fits and is_large and shape.channels % BATCHED_STEP_THREADS == 0
