"""A pure function from a shape and a GPU to the route of backward.cu. The constants were measured on an H200."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ridgeline.ops.hyena import routes
from ridgeline.ops.hyena.routes import CHUNK, TILE, Features
from ridgeline.runtime.device import Gpu
from ridgeline.runtime.launch import ceil_div

_INPUTS = 4
_START_TILES = 3  # what starting and finishing a CTA costs
_AGGREGATE_COST = 1.4  # of a modal filter whose sequences are cut
_TILE_COST = {16: 1.0, 8: 0.6, 4: 0.5}  # by channel tile
# Neighbouring tiles of 8 channels share sectors. With a light filter they drift apart, and take twice the time.
_LIGHT_BLOCKS, _LONGEST_SHARED_RANGE = 3, 4096
# By element and whether it is modal: the most blocks with which 16 warps do not spill.
_WIDE_BLOCKS = {("bf16", False): 9, ("bf16", True): 1, ("f16", False): 3}

# As in short_block_backward.cu.
SHORT_BLOCK_CHANNELS, SHORT_BLOCK_STAGE_BYTES = 64, 4096
_SHORT_BLOCK_TAPS, _SHORT_BLOCK_LAG = 7, 8
_SHORT_BLOCK_WARPS, _SHORT_BLOCK_STAGES = 8, 2  # what an SM's registers hold; more stages gain nothing
_SHORTEST_SEGMENT = 64  # each runs 16 steps more, and has partial sums as large as 12 rows
_LONGEST_SHORT_BLOCK = 2**30  # it counts steps in 32 bits


class Shape(NamedTuple):
    batch: int
    channels: int
    length: int
    size: int  # taps or modes
    packed: bool = False


@dataclass(frozen=True)
class BackwardRoute:
    name: str  # "time_contiguous", "channel_last" or "short_block"
    blocks: int  # of 16 lags or modes
    warps: int = 1  # and channels, of a thread block
    stages: int = 2
    blocks_per_sm: int = 1
    ctas: int = 1  # of each channel
    steps: int = 0  # of a CTA
    has_aggregates: bool = False  # a first launch finds what a modal filter's CTAs hand to each other

    def grid(self, channels: int) -> int:
        return self.ctas * ceil_div(channels, self.warps)


def shared_bytes(route: BackwardRoute, features: Features) -> int:
    """Return the size of `Shared` in backward.cu; the compiler checks that it is enough."""
    terms, blocks = routes.TERMS[features.element], route.blocks
    tiles = _INPUTS * TILE * (4 if features.element == "f32" else 2)
    if features.modal:
        inner = 4 * CHUNK * (17 * blocks + 2) + 16 + 512 * (terms + 2 * blocks * (terms + max(terms, 2)))
    else:
        inner = terms * (2 * 1280 + 8 * CHUNK * (blocks + 1)) + 16
    staging = route.stages * tiles + 128
    if route.name == "channel_last":
        staging = route.warps * (route.stages + 1) * tiles + 1024 * route.stages + 512
        if features.shifted:
            staging += route.warps * tiles + 128 * route.stages
    crowded = route.warps > 8 and (features.modal or blocks > 5)
    short_sums = features.short_taps + (1 if features.short_bias else 0)
    stored_sums = max(3 * short_sums - 1, 0) if crowded else 0
    return 128 * ceil_div(staging + 656 + route.warps * (inner + 128 + 128 * stored_sums + 16), 128)


def kernel_routes(gpu: Gpu, features: Features, blocks: int, channel_last: bool) -> list[BackwardRoute]:
    """Return the routes that a GPU can hold, the widest first. The time-contiguous kernel takes any strides."""
    tuned = routes.is_tuned(gpu, features, blocks)
    wide = gpu.architecture == routes.MEASURED_ARCHITECTURE and blocks <= _WIDE_BLOCKS.get(features[:2], 0)
    found: dict[int, BackwardRoute] = {}
    for warps in (8, 4) if features.element == "f32" else (16, 8) if wide else (8,):
        for route in (BackwardRoute("channel_last", blocks, warps, stages) for stages in (3, 2)):
            if channel_last and shared_bytes(route, features) <= gpu.shared_bytes:
                found.setdefault(warps, route)
    deep = BackwardRoute("time_contiguous", blocks, stages=4, blocks_per_sm=16 if tuned and not channel_last else 8)
    is_starved = gpu.blocks_that_fit(shared_bytes(deep, features)) < 8
    return list(found.values()) or [
        replace(deep, stages=3) if features.element == "f32" or features.modal or is_starved else deep
    ]


def has_room_for_shifts(gpu: Gpu, features: Features, size: int) -> bool:
    """Whether both passes can spare the shared memory. Otherwise misaligned rows move an element at a time."""
    if (blocks := routes.blocks_for(features, size)) is None:
        return False
    if gpu.architecture > routes.MEASURED_ARCHITECTURE and blocks == routes.FIR_BLOCKS[-1]:  # which would spill
        return False
    plain, shifted = (features._replace(shifted=choice) for choice in (False, True))
    forward_bytes = routes.shared_bytes(routes.channel_last_routes(gpu, shifted, blocks)[-1], shifted)
    before, after = (kernel_routes(gpu, each, blocks, True)[0].name for each in (plain, shifted))
    return forward_bytes <= gpu.shared_bytes and before == after


def divided(route: BackwardRoute, modal: bool, shape: Shape, ctas: int) -> BackwardRoute:
    """Share the steps among at most `ctas`, in whole sequences where there are enough."""
    total, whole = shape.batch * shape.length, ctas == 1 or (ctas <= shape.batch and not shape.packed)
    unit = shape.length if whole else TILE
    steps = unit * ceil_div(total, unit * ctas)
    return replace(
        route, ctas=ceil_div(total, steps), steps=steps, has_aggregates=modal and not whole and steps < total
    )


def _cost(route: BackwardRoute, gpu: Gpu, shape: Shape) -> float:
    waves = ceil_div(route.grid(shape.channels), gpu.sm_count * route.blocks_per_sm)
    tiles = route.steps / shape.length * ceil_div(shape.length, TILE) + _START_TILES
    return waves * tiles * _TILE_COST.get(route.warps, 1) * (_AGGREGATE_COST if route.has_aggregates else 1)


def choose(gpu: Gpu, features: Features, channel_last: bool, shape: Shape) -> BackwardRoute | None:
    """Return a route, or None if no single kernel holds the filters."""
    blocks = routes.blocks_for(features, shape.size)
    # The history, with the short filter's own, must lie in the one tile before.
    if blocks is None or (not features.modal and shape.size + max(features.short_taps, 1) - 2 > TILE):
        return None
    candidates = []
    for route in kernel_routes(gpu, features, blocks, channel_last):
        wave_size = gpu.sm_count * route.blocks_per_sm
        counts = {1, shape.batch} if shape.batch <= wave_size else {1}
        counts |= {max(waves * wave_size // route.grid(shape.channels), 1) for waves in (1, 2, 3, 4)}
        if route.warps == 8 and features.element != "f32" and not features.modal and blocks <= _LIGHT_BLOCKS:
            counts = {max(count, shape.batch * shape.length // _LONGEST_SHARED_RANGE) for count in counts}
        candidates += [divided(route, features.modal, shape, count) for count in sorted(counts)]
    return min(candidates, key=lambda route: _cost(route, gpu, shape))


def choose_short_block(gpu: Gpu, features: Features, shape: Shape) -> BackwardRoute | None:
    """Return the route of Evo 2's block of 7 taps, or None for any other."""
    is_usual = features.short_taps == 3 and features.triples and features.element != "f32"
    is_usual &= not (features.modal or features.short_bias or features.masked)
    fits = shape.size <= _SHORT_BLOCK_TAPS and shape.channels % SHORT_BLOCK_CHANNELS == 0
    if not (is_usual and fits) or not _SHORTEST_SEGMENT <= shape.length <= _LONGEST_SHORT_BLOCK:
        return None
    tiles, length = shape.batch * shape.channels // SHORT_BLOCK_CHANNELS, shape.length
    wave_size, most = gpu.sm_count * _SHORT_BLOCK_WARPS, length // _SHORTEST_SEGMENT
    counts = [min(max(waves * wave_size // tiles, 1), most) for waves in (1, 2, 3, 4)]
    count = min(counts, key=lambda count: ceil_div(count * tiles, wave_size) * (length / count + _SHORTEST_SEGMENT))
    steps = _SHORT_BLOCK_LAG * ceil_div(length, _SHORT_BLOCK_LAG * count)
    return BackwardRoute(
        "short_block", 1, 1, _SHORT_BLOCK_STAGES, _SHORT_BLOCK_WARPS, shape.batch * ceil_div(length, steps), steps
    )
