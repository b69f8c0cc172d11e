"""A pure function from a shape and a GPU to a route of the FFT kernels. The constants were measured on an H200."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ridgeline.runtime.device import HOPPER, Gpu
from ridgeline.runtime.launch import ceil_div

THREAD_POINTS = 16  # as in block_fft.cuh
CORE_POINTS = (512, 1024, 2048, 4096)
WIDE_POINTS = 8192  # of a fused kernel that fills an SM
EDGE_RADICES = (2, 3, 4, 6, 8, 12, 16, 24, 32)
MIDDLE_RADIX = 16
MAX_TAPS = 2**29  # steps within a window are counted in 32 bits
THREADS_PER_SM = 512  # of the core kernel, on an SM

_STORED = 6  # as in fft_core.cu
_MAX_MIDDLE_PASSES = 4
_ALIGNMENT = 64  # of windows, in steps
_FUSED_COST = {512: 0.86, 1024: 0.89, 2048: 0.93, 4096: 1.0, WIDE_POINTS: 1.4}  # of a transform, for each step
_SPLIT_COST, _MIDDLE_COST = 2.4, 1.7
_MIN_SCRATCH = 2**27  # bytes; smaller chunks leave the GPU idle between launches
_SCRATCH_SHARE = (0.25, 0.75)  # of the output's size, forward and backward
_START_COST = 0.7  # of a thread block, in transforms
_MOST_JOBS = 8
_WAVES = 8  # with fewer, the last one's idle SMs cost more than transforming the filter again
_MIN_PART = 4  # windows for each transform of the filter, once the GPU is full


class Shape(NamedTuple):
    batch: int
    channels: int
    length: int
    groups: int
    taps: int  # at most `length`
    itemsize: int
    dense: bool  # every tensor is contiguous in time
    backward: bool = False


@dataclass(frozen=True)
class FftRoute:
    """Overlap-save: each window gives `hop` results, and has `overlap` more steps for the filter to reach into."""

    points: int  # complex, of a thread block
    radix: int = 1  # segments that the edge kernel makes; with 1 there is only the core kernel
    middle_passes: int = 0
    overlap: int = 0
    hop: int = 0
    # A chunk is some whole groups, or some channels of one, in some of the batch's windows.
    groups: int = 1
    channels_per_group: int = 1
    windows: int = 1
    parts: int = 1  # of a group's windows in a chunk
    jobs: int = 1  # parts that a thread block takes in turn

    @property
    def name(self) -> str:
        return "fused" if self.radix == 1 else "split"

    @property
    def segments(self) -> int:
        return self.radix * MIDDLE_RADIX**self.middle_passes

    @property
    def size(self) -> int:
        """Return the real steps of a window."""
        return 2 * self.points * self.segments


def shared_bytes(points: int, backward: bool) -> int:
    """Return the size of `Shared` in fft_core.cu."""
    threads = points // THREAD_POINTS
    pair_roots, stored = threads if points == WIDE_POINTS else 2, _STORED * threads if backward else 0
    return 8 * (2 * points + threads + pair_roots + stored) + 64 * (threads + THREAD_POINTS + 1)


def needs_more_registers(gpu: Gpu) -> bool:
    return gpu.architecture > HOPPER


def fused_points(gpu: Gpu, backward: bool) -> tuple[int, ...]:
    has_room = shared_bytes(WIDE_POINTS, backward) <= gpu.shared_bytes and not (backward and needs_more_registers(gpu))
    return (*CORE_POINTS, WIDE_POINTS) if has_room else CORE_POINTS


def _transforms(gpu: Gpu, shape: Shape) -> Iterator[FftRoute]:
    if shape.dense:
        yield from map(FftRoute, fused_points(gpu, shape.backward))
    else:
        yield from (FftRoute(points, EDGE_RADICES[0]) for points in CORE_POINTS)
    for passes in range(_MAX_MIDDLE_PASSES + 1):
        yield from (FftRoute(CORE_POINTS[-1], radix, passes) for radix in EDGE_RADICES)


def windowed(route: FftRoute, shape: Shape) -> FftRoute:
    """Lay a route's windows over the sequence. The hop is not positive if they are too short."""
    if shape.length + shape.taps - 1 <= route.size:
        return replace(route, overlap=0, hop=shape.length)
    overlap = _ALIGNMENT * ceil_div(shape.taps - 1, _ALIGNMENT)
    return replace(route, overlap=overlap, hop=route.size - overlap)


def _cost(route: FftRoute, shape: Shape) -> float:
    transforms = 2 * shape.batch * shape.channels * ceil_div(shape.length, route.hop) + shape.groups
    split_cost = _SPLIT_COST + route.middle_passes * _MIDDLE_COST
    return transforms * route.size * (_FUSED_COST[route.points] if route.radix == 1 else split_cost)


def _evenly(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, max(most, 1)))


def in_chunks(route: FftRoute, gpu: Gpu, shape: Shape, scratch_bytes: int) -> FftRoute:
    """Divide the work into chunks whose planes take about `scratch_bytes`, and each chunk's into thread blocks."""
    groups, channels_per_group = shape.groups, shape.channels // shape.groups
    windows = shape.batch * ceil_div(shape.length, route.hop)
    if route.radix > 1:
        signals, filters = (3 if route.overlap > 0 else 2, 2) if shape.backward else (1, 1)
        rows = scratch_bytes // (4 * route.size)
        fitting = (rows - filters) // signals
        # Channel-last tensors need many channels in a chunk. The others do better with few filters.
        wanted = 1 if shape.dense else min(shape.channels, _ALIGNMENT)
        windows = _evenly(windows, fitting // max(channels_per_group, wanted))
        groups, channels_per_group = (
            _evenly(groups, rows // (signals * channels_per_group * windows + filters)),
            _evenly(channels_per_group, fitting),
        )
    wave_size = gpu.sm_count * THREADS_PER_SM * THREAD_POINTS // route.points
    items, blocks = channels_per_group * windows, groups * route.segments
    parts = max(min(ceil_div(_WAVES * wave_size, blocks), items // _MIN_PART), wave_size // blocks, 1)
    parts = ceil_div(items, ceil_div(items, parts))

    def cost(jobs: int) -> float:
        waves = ceil_div(ceil_div(groups * parts, jobs) * route.segments, wave_size)
        return waves * (jobs * (2 * ceil_div(items, parts) + 1) + _START_COST)

    jobs = min(range(1, _MOST_JOBS + 1), key=cost) if items < _MIN_PART else 1
    return replace(route, groups=groups, channels_per_group=channels_per_group, windows=windows, parts=parts, jobs=jobs)


def choose(gpu: Gpu, shape: Shape) -> FftRoute:
    candidates = [windowed(route, shape) for route in _transforms(gpu, shape)]
    route = min((route for route in candidates if route.hop > 0), key=lambda route: _cost(route, shape))
    output_bytes = shape.batch * shape.channels * shape.length * shape.itemsize
    return in_chunks(route, gpu, shape, max(_MIN_SCRATCH, int(output_bytes * _SCRATCH_SHARE[shape.backward])))
