"""Pure functions from a scan's shape, its dtypes and the GPU to a route.

Each tiling's time for a chunk was measured on an H200. A route is the tiling, and the split of time, for which
those times and the number of waves of blocks predict the least.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ridgeline.ops.mamba.calls import INTERVAL_BYTES
from ridgeline.runtime.device import Gpu
from ridgeline.runtime.launch import VECTOR_BYTES, WARP, ceil_div, next_power_of_two

MAX_STATES = 256
GROUP = 16  # states whose B and C are staged together
QUAD = 4
SHORT_ROW = 256
ELEMENT_BYTES = {"f32": 4, "f16": 2, "bf16": 2}

MEASURED_ARCHITECTURE = 90
_MOST_TUNED_STATES = 64
_LANES_PER_CHANNEL = 8  # of the general route and of every backward one
_SHORT_STEPS, _LONG_STEPS = 8, 16
_FULL_WARPS = 12  # what an SM's registers hold
_ENOUGH_WARPS = 8  # two for each scheduler
_MAX_SEGMENTS = 128  # each block adds up the aggregates before its own
_BOOKKEEPING_BYTES = 160  # `WorkRange` in scan_work.cuh
_MBARRIER_BYTES = 16

_LATENCY_SHARE = 0.4  # of a chunk's time, which running fewer warps does not save
_START_CHUNKS = 0.6  # what starting a block costs
_LAUNCH_US = 3
_AGGREGATE_SHARE = {"forward": 0.7, "backward": 0.3}  # the time of the aggregates' pass, over the scan's
_REDUCTION_BYTES_A_MICROSECOND = 3.4e6

# In activations: the checkpoints and the partial sums of dB and dC together, and the least that those may have.
_SCRATCH_SHARE, _LEAST_PARTIALS_SHARE = 1.7, 0.5
_LEAST_WINDOW_BYTES = 2**23


class MatrixKind(NamedTuple):
    element: str
    layout: str  # TIME_CONTIGUOUS, STATE_CONTIGUOUS or CONSTANT


class ScanFeatures(NamedTuple):
    """What a scan's kernels are compiled for. The flags tell which tensors are channel-last; backward, y is dy."""

    element: str
    max_states: int
    B: MatrixKind
    C: MatrixKind
    gated: bool = True
    u_last: bool = False
    delta_last: bool = False
    z_last: bool = False
    y_last: bool = False


class ScanShape(NamedTuple):
    sequences: int
    channels: int
    channels_per_group: int  # channels in a run that shares both B and C
    length: int  # of a row, which packed sequences share
    batch: int
    states: int

    @property
    def mean_length(self) -> int:
        return ceil_div(self.batch * self.length, max(self.sequences, 1))


@dataclass(frozen=True)
class Tiling:
    """A block's threads: each has `steps` steps of one channel, and `lanes_per_channel` lanes share a channel."""

    lanes_per_channel: int
    steps: int
    warps: int
    blocks_per_sm: int = 1
    flush_lag: int = 1  # backward, the states between writing a warp's sums of dB and dC and adding them up
    stages: int = 2  # backward, the chunks of activations in shared memory

    @property
    def chunk(self) -> int:
        return self.lanes_per_channel * self.steps

    @property
    def channels(self) -> int:
        return self.warps * WARP // self.lanes_per_channel

    def channel_tiles(self, shape: ScanShape) -> int:
        return shape.channels // shape.channels_per_group * ceil_div(shape.channels_per_group, self.channels)


@dataclass(frozen=True)
class ScanRoute:
    """Time is covered by `windows` launches, each of which scans `segments` parts of its window at once."""

    name: str
    tiling: Tiling
    segments: int = 1
    windows: int = 1
    aggregate: Tiling | None = None  # of the aggregates' pass


def _tile_bytes(tiling: Tiling, element: str, rows: int, channel_last: bool) -> int:
    spare_fragments = tiling.lanes_per_channel if channel_last else rows
    return rows * tiling.chunk * ELEMENT_BYTES[element] + spare_fragments * VECTOR_BYTES


def shared_bytes(kernel: str, tiling: Tiling, features: ScanFeatures) -> int:
    """Return the size of the kernel's `Shared`, or a little more. Compilation fails if it is less."""
    f, group, table = features, min(features.max_states, GROUP), 4 * features.max_states * tiling.channels

    def activations(*channel_last: bool) -> int:
        return sum(_tile_bytes(tiling, f.element, tiling.channels, last) for last in channel_last)

    def matrix(kind: MatrixKind) -> int:
        if kind.layout == "CONSTANT":
            return table
        return _tile_bytes(tiling, kind.element, group, kind.layout == "STATE_CONTIGUOUS") + 4 * group * tiling.chunk

    common = _BOOKKEEPING_BYTES + 2 * table
    if kernel == "forward":
        return common + activations(f.u_last, f.u_last, f.delta_last, f.z_last) + matrix(f.B) + matrix(f.C)
    if kernel == "aggregate":
        return common + activations(f.u_last, f.delta_last, f.z_last) + matrix(f.B)
    if kernel == "reverse_aggregate":
        return common + activations(f.y_last, f.delta_last, f.z_last) + matrix(f.C)
    rows = 4 * 2 * tiling.flush_lag * tiling.warps * tiling.chunk
    matrices = sum(matrix(kind) + (table if kind.layout == "CONSTANT" else rows) for kind in (f.B, f.C))
    stages = tiling.stages * activations(f.u_last, f.delta_last, f.z_last, f.y_last)
    return common + 2 * table + stages + matrices + 4 * 4 * tiling.channels + 2 * tiling.flush_lag * _MBARRIER_BYTES


class _Candidate(NamedTuple):
    name: str
    tiling: Tiling
    chunk_us: float  # that an SM full of such blocks takes for a chunk of each, at 16 states


def _general(gpu: Gpu, features: ScanFeatures, shape: ScanShape, kernel: str, steps: int) -> Tiling:
    """Return the largest block of up to four warps that the GPU holds and the groups of channels fill.

    Where too few of those fit on an SM, the backward pass gives up a stage for a larger block.
    """
    widest = next_power_of_two(ceil_div(shape.channels_per_group, QUAD))
    fitting = []
    for warps, stages in ((4, 2), *([(8, 1), (6, 1), (4, 1)] if kernel == "backward" else []), (2, 2), (1, 2)):
        tiling = Tiling(_LANES_PER_CHANNEL, steps, warps, stages=stages)
        fit = gpu.blocks_that_fit(shared_bytes(kernel, tiling, features))
        if fit and warps <= widest:
            fitting.append(replace(tiling, blocks_per_sm=min(fit, _FULL_WARPS // warps)))
    if not fitting:
        raise ValueError(f"a block of the scan needs more than the GPU's {gpu.shared_bytes} bytes of shared memory")

    def merit(tiling: Tiling) -> tuple[int, int]:
        """With many states, each block's partial sums of dB and dC are large, so the fewer blocks the better."""
        resident_warps = min(tiling.warps * tiling.blocks_per_sm, _ENOUGH_WARPS)
        return resident_warps, tiling.warps if features.max_states > GROUP else 0

    return max(fitting, key=merit)


def aggregate_tiling(gpu: Gpu, features: ScanFeatures, shape: ScanShape, reverse: bool) -> Tiling:
    return _general(gpu, features, shape, "reverse_aggregate" if reverse else "aggregate", _LONG_STEPS)


def _windows(features: ScanFeatures, shape: ScanShape, tiling: Tiling) -> tuple[int, int]:
    """Return how many launches keep the partial sums of dB and dC within their budget, and their bytes in all."""
    per_step = sum(kind.layout != "CONSTANT" for kind in (features.B, features.C))
    partials = 4 * per_step * shape.batch * tiling.channel_tiles(shape) * shape.states * shape.length
    activation = shape.batch * shape.channels * shape.length * ELEMENT_BYTES[features.element]
    share = max(_SCRATCH_SHARE - 4 * shape.states / INTERVAL_BYTES, _LEAST_PARTIALS_SHARE)
    budget, chunks = max(int(share * activation), _LEAST_WINDOW_BYTES), ceil_div(shape.length, tiling.chunk)
    window_chunks = max(chunks * budget // max(partials, 1), 1)  # a window holds whole ones
    return max(ceil_div(chunks, window_chunks), 1), partials


def _estimate_us(gpu: Gpu, shape: ScanShape, candidate: _Candidate, segments: int, windows: int) -> float:
    tiling, ranges = candidate.tiling, shape.batch * (segments - 1) + shape.sequences
    chunks = ceil_div(ceil_div(shape.batch * shape.length, max(ranges * windows, 1)), tiling.chunk)
    waves = ceil_div(ranges * tiling.channel_tiles(shape), gpu.sm_count) / tiling.blocks_per_sm
    work = _LATENCY_SHARE * math.ceil(waves) + (1 - _LATENCY_SHARE) * waves
    return windows * work * candidate.chunk_us * (chunks * max(shape.states / GROUP, 0.5) + _START_CHUNKS)


def _fastest(
    gpu: Gpu, features: ScanFeatures, shape: ScanShape, kernel: str, candidates: list[_Candidate]
) -> ScanRoute:
    """The last candidate is the general one. Each is tried whole, and split in time so as to fill the GPU."""
    backward, is_measured = kernel == "backward", gpu.architecture == MEASURED_ARCHITECTURE
    aggregate = aggregate_tiling(gpu, features, shape, backward)
    estimates: dict[ScanRoute, float] = {}
    for candidate in candidates if is_measured and features.max_states <= _MOST_TUNED_STATES else candidates[-1:]:
        tiling = candidate.tiling
        if gpu.blocks_that_fit(shared_bytes(kernel, tiling, features)) < tiling.blocks_per_sm:
            continue
        windows, partial_bytes = _windows(features, shape, tiling) if backward else (1, 0)
        extra_us = partial_bytes / _REDUCTION_BYTES_A_MICROSECOND + windows * _LAUNCH_US
        whole = ScanRoute(candidate.name, tiling, 1, windows)
        estimates[whole] = _estimate_us(gpu, shape, candidate, 1, windows) + extra_us
        if tiling.lanes_per_channel != _LANES_PER_CHANNEL or candidate.name == "short":
            continue
        room = gpu.sm_count * tiling.blocks_per_sm / max(shape.batch * tiling.channel_tiles(shape), 1)
        for waves in (1, 2, 3):
            segments = min(int(waves * room), ceil_div(shape.length, windows * aggregate.chunk), _MAX_SEGMENTS)
            if segments > max(shape.sequences // max(shape.batch, 1), 1):
                route = ScanRoute("split" if is_measured else "general", tiling, segments, windows, aggregate)
                scan_us = _estimate_us(gpu, shape, candidate, segments, windows)
                estimates[route] = scan_us * (1 + _AGGREGATE_SHARE[kernel]) + windows * _LAUNCH_US + extra_us
    return min(estimates, key=estimates.__getitem__)


def forward_candidates(gpu: Gpu, features: ScanFeatures, shape: ScanShape) -> list[_Candidate]:
    narrow_penalty = 1.4 if features.u_last else 1  # twelve channels are less than a sector of memory
    short = (
        [_Candidate("short", Tiling(_LANES_PER_CHANNEL, _SHORT_STEPS, 4, 3), 4.3)]
        if shape.mean_length <= SHORT_ROW
        else []
    )
    return [
        *short,
        _Candidate("staged", Tiling(4, _LONG_STEPS, 4, 3), 6.4),
        _Candidate("staged", Tiling(8, _LONG_STEPS, _FULL_WARPS), 6.8),
        _Candidate("staged", Tiling(16, _LONG_STEPS, _FULL_WARPS), 7.5),
        _Candidate("staged", Tiling(32, _LONG_STEPS, _FULL_WARPS), 8.3 * narrow_penalty),
        _Candidate("general", _general(gpu, features, shape, "forward", _LONG_STEPS), 7.1),
    ]


def backward_candidates(gpu: Gpu, features: ScanFeatures, shape: ScanShape) -> list[_Candidate]:
    steps = (
        INTERVAL_BYTES // ELEMENT_BYTES[features.element] // _LANES_PER_CHANNEL
    )  # a chunk is the checkpoints' interval
    scale, lag = (1.0, 2) if steps == _LONG_STEPS else (0.62, 4)
    short = _Candidate("short", Tiling(_LANES_PER_CHANNEL, _SHORT_STEPS, _FULL_WARPS, flush_lag=4), 13)
    return [
        *([short] if shape.length <= short.tiling.chunk else []),
        _Candidate("staged", Tiling(_LANES_PER_CHANNEL, steps, _FULL_WARPS, flush_lag=lag), 21 * scale),
        _Candidate("staged", Tiling(_LANES_PER_CHANNEL, steps, 8, flush_lag=lag), 17.3 * scale),
        _Candidate("general", _general(gpu, features, shape, "backward", steps), 24 * scale),
    ]


@lru_cache(maxsize=4096)
def choose_forward(gpu: Gpu, features: ScanFeatures, shape: ScanShape) -> ScanRoute:
    return _fastest(gpu, features, shape, "forward", forward_candidates(gpu, features, shape))


@lru_cache(maxsize=4096)
def choose_backward(gpu: Gpu, features: ScanFeatures, shape: ScanShape) -> ScanRoute:
    return _fastest(gpu, features, shape, "backward", backward_candidates(gpu, features, shape))
