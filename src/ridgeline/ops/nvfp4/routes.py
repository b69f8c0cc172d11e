"""Pure functions from a GEMM's shape and the GPU to its route.

Beyond one row, each candidate has the times that one block of threads took on an H200, and the one with the shortest
queue on an SM wins. Other GPUs choose likewise among the candidates that they can run.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES
from ridgeline.runtime.device import HOPPER, Gpu
from ridgeline.runtime.launch import VECTOR_BYTES, WARP, ceil_div

WARPGROUP_STEP = 128  # values of K that a warpgroup takes at a time
_GEMV_STEP_BLOCKS, _GEMV_WARPS = 16, 16  # the second are those that an SM has registers for
_FEWEST_STAGES = 2
_MOST_FP32_ROWS = 256  # beyond that, PyTorch's GEMM can use TF32 if the user allows it
_LARGE_TILE_ROWS, _MOST_EXTRA_ROWS = 128, 16
_SUM_BYTES, _SUM_PADDING = 4, 4


def _partials_bytes(parts: int, rows: int, outputs: int) -> int:
    return _SUM_BYTES * parts * rows * (outputs + _SUM_PADDING)


@dataclass(frozen=True)
class Gemv:
    """The parameters of gemv.cu."""

    warps: int
    blocks_per_sm: int  # blocks on an SM, which limits the registers
    prefetch_distance: int = 2

    name = "gemv"
    outputs = 16
    rows = 1

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def shared_bytes(self, itemsize: int) -> int:
        return self.warps * (4 * 10 * VECTOR_BYTES + _SUM_BYTES * self.outputs)


@dataclass(frozen=True)
class MmaGemm:
    """The parameters of mma_gemm.cu."""

    outputs: int
    rows: int
    steps: int
    stages: int
    blocks_per_sm: int
    warps: int = 8

    name = "mma_gemm"

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def shared_bytes(self, itemsize: int) -> int:
        blocks = 4 * self.warps * self.steps
        stage = self.outputs * (blocks * BLOCK_BYTES + 32 + (blocks | 16)) + self.rows * blocks * BLOCK * itemsize
        return max(self.stages * stage, _partials_bytes(self.warps, self.rows, self.outputs))


@dataclass(frozen=True)
class WgmmaGemm:
    """The parameters of wgmma_gemm.cu."""

    outputs: int
    rows: int
    k_groups: int
    stages: int
    prefetch_distance: int

    name = "wgmma_gemm"

    @property
    def threads(self) -> int:
        return self.outputs // 16 * self.k_groups * WARP

    def shared_bytes(self, itemsize: int) -> int:
        ring = self.stages * self.k_groups * self.rows * WARPGROUP_STEP * itemsize
        return max(ring, _partials_bytes(self.k_groups, self.rows, self.outputs)) + 2 * VECTOR_BYTES * self.stages


@dataclass(frozen=True)
class GroupedGemm:
    """The parameters of grouped_gemm.cu, and the steps of 128 that each CTA of a launch takes under stream-K."""

    rows: int
    stages: int
    uses_wgmma: bool
    share: int = 0  # even, or 0 for whole tiles

    name = "grouped_gemm"
    outputs = 256
    threads = 20 * WARP
    row_multiple = 32  # of its mainloops
    width_multiple, output_multiple = 64, 8

    def shared_bytes(self, itemsize: int = 2) -> int:
        weights = self.outputs * (WARPGROUP_STEP // 2 + 4 * WARPGROUP_STEP // BLOCK)
        return self.stages * (self.rows * WARPGROUP_STEP * itemsize + weights + 64)

    def steps(self, blocks: int) -> int:
        """Of a tile. They are rounded up to even, so that each part's scales are aligned."""
        return 2 * ceil_div(blocks * BLOCK, 2 * WARPGROUP_STEP)

    def most_parts(self, blocks: int) -> int:
        return ceil_div(self.steps(blocks), self.share) + (self.steps(blocks) % self.share > 0)

    def tile_rows(self, rows: int) -> int:
        """Of one matrix's tiles, which are about equally high."""
        return ceil_div(rows, ceil_div(rows, self.rows) * self.row_multiple) * self.row_multiple


Route = Gemv | MmaGemm | WgmmaGemm | GroupedGemm


class Candidate(NamedTuple):
    route: MmaGemm | WgmmaGemm
    start_us: float  # of a launch
    block_us: float
    us_a_1024: float  # values of K, in one block

    def time_us(self, gpu: Gpu, rows: int, outputs: int, width: int) -> float:
        blocks = ceil_div(rows, self.route.rows) * ceil_div(outputs, self.route.outputs)
        return self.start_us + ceil_div(blocks, gpu.sm_count) * (self.block_us + self.us_a_1024 * width / 1024)


_HALF_CANDIDATES = (
    Candidate(MmaGemm(16, 8, steps=2, stages=3, blocks_per_sm=3), 1.9, 0.7, 0.36),
    Candidate(MmaGemm(32, 8, steps=2, stages=3, blocks_per_sm=2), 2.2, 0.8, 0.6),
    Candidate(MmaGemm(64, 8, steps=1, stages=3, blocks_per_sm=2), 2.4, 0.4, 1.26),
    Candidate(MmaGemm(32, 16, steps=1, stages=4, blocks_per_sm=2), 2.5, 0.65, 0.83),
    Candidate(MmaGemm(64, 16, steps=1, stages=3, blocks_per_sm=2), 2.4, 0.9, 1.44),
    Candidate(MmaGemm(32, 32, steps=1, stages=4, blocks_per_sm=1), 1.1, 2.3, 1.16),
    Candidate(MmaGemm(64, 32, steps=1, stages=3, blocks_per_sm=1), 0.5, 3.2, 1.99),
    Candidate(MmaGemm(32, 64, steps=1, stages=3, blocks_per_sm=1), 1.0, 2.7, 1.94),
    Candidate(WgmmaGemm(64, 64, k_groups=4, stages=3, prefetch_distance=3), 1.5, 4.5, 2.3),
    Candidate(WgmmaGemm(128, 64, k_groups=2, stages=4, prefetch_distance=4), 1.5, 5.5, 3.7),
    Candidate(WgmmaGemm(64, 128, k_groups=2, stages=3, prefetch_distance=3), 1.5, 4.7, 4.05),
    Candidate(WgmmaGemm(128, 128, k_groups=2, stages=3, prefetch_distance=1), 1.5, 6.8, 5.75),
    Candidate(WgmmaGemm(128, 256, k_groups=1, stages=3, prefetch_distance=1), 1.5, 7.5, 10.8),
)
_SINGLE_CANDIDATES = (
    Candidate(MmaGemm(32, 8, steps=1, stages=4, blocks_per_sm=2), 3.1, 0.3, 1.19),
    Candidate(MmaGemm(64, 8, steps=1, stages=3, blocks_per_sm=2), 2.7, 0.6, 1.85),
    Candidate(MmaGemm(64, 16, steps=1, stages=3, blocks_per_sm=1), 0.5, 2.9, 2.73),
)


def candidates(gpu: Gpu, itemsize: int) -> Iterator[Candidate]:
    """Yield those that the GPU can run, with fewer stages where it has less shared memory."""
    for candidate in _HALF_CANDIDATES if itemsize == 2 else _SINGLE_CANDIDATES:
        route = candidate.route
        if isinstance(route, WgmmaGemm):
            yield from [candidate] if gpu.architecture == HOPPER else []
            continue
        if gpu.architecture != HOPPER:
            route = replace(route, blocks_per_sm=1)  # other GPUs need more registers
        while route.shared_bytes(itemsize) > gpu.shared_bytes and route.stages >= _FEWEST_STAGES:
            route = replace(route, stages=route.stages - 1)
        if route.stages >= _FEWEST_STAGES:
            yield candidate._replace(route=route)


def choose_grouped(gpu: Gpu) -> GroupedGemm:
    if gpu.architecture == HOPPER:
        return GroupedGemm(128, 4, uses_wgmma=True)
    deep = GroupedGemm(64, 4, uses_wgmma=False)
    return deep if deep.shared_bytes() <= gpu.shared_bytes else replace(deep, stages=_FEWEST_STAGES)


def _grouped(gpu: Gpu, rows: int, outputs: int, width: int, matrices: int) -> Iterator[tuple[float, Route]]:
    """Yield its times for one matrix, with and without stream-K. Its tiles are wide, so L2 is no limit."""
    route = choose_grouped(gpu)
    if matrices > 1 or not route.uses_wgmma or width % route.width_multiple or outputs % route.output_multiple:
        return
    tiles, steps = ceil_div(rows, route.rows) * ceil_div(outputs, route.outputs), route.steps(width // BLOCK)
    start_us, part_us = 5.0 + 0.6 * rows * outputs / 1e6, 1.5 * rows * outputs / tiles / 1e6

    def step_us(ctas: int) -> float:
        """It rises as more SMs share the power and L2."""
        return (0.52 + 0.18 * route.tile_rows(rows) / route.row_multiple) * (
            1 + 0.18 * min(ctas / gpu.sm_count, 1) ** 3
        )

    yield start_us + ceil_div(tiles, gpu.sm_count) * steps * step_us(tiles), route
    # A share that divides a tile leaves some SMs idle, and writes fewer parts.
    for most_ctas in (gpu.sm_count // tiles * tiles, gpu.sm_count) if tiles < gpu.sm_count else ():
        share = 2 * ceil_div(tiles * steps, 2 * most_ctas)
        ctas = ceil_div(tiles * steps, share)
        parts = ctas + (tiles if steps % share else 0)
        yield start_us + 1.2 + parts * part_us + share * step_us(ctas), replace(route, share=share)


def _times(gpu: Gpu, rows: int, outputs: int, width: int, itemsize: int, matrices: int) -> list[tuple[float, Route]]:
    found = [(each.time_us(gpu, rows, outputs, width), each.route) for each in candidates(gpu, itemsize)]
    return [*found, *(_grouped(gpu, rows, outputs, width, matrices) if itemsize == 2 else ())]


def _expanded_us(gpu: Gpu, rows: int, outputs: int, width: int, matrices: int) -> float:
    """Dequantising, then a GEMM that is bound by reading the weights or by the tensor cores."""
    activation_us = 2 + rows * outputs * 3 / 4e6 if matrices > 1 else 0
    return 5 * matrices + outputs * width / 2**20 / gpu.sm_count * (82 + max(79, 0.34 * rows)) + activation_us


def choose_gemv(gpu: Gpu, outputs: int, blocks: int) -> Gemv:
    """Divide K among as many warps as have work and can all run at once."""
    room = _GEMV_WARPS * gpu.sm_count // max(ceil_div(outputs, Gemv.outputs), 1)
    warps = next((n for n in (8, 4) if n <= room and n // 2 * _GEMV_STEP_BLOCKS < blocks), 2)
    return Gemv(warps, _GEMV_WARPS // warps)


def choose_linear(gpu: Gpu, rows: int, outputs: int, blocks: int, itemsize: int, matrices: int = 1) -> Route | None:
    """Return None where the weights are to be expanded for PyTorch's GEMM. `outputs` are those of all matrices."""
    if rows == 1 and itemsize == 2:
        return choose_gemv(gpu, outputs, blocks)
    shape = (gpu, rows, outputs, blocks * BLOCK)
    time_us, route = min(_times(*shape, itemsize, matrices), key=itemgetter(0))
    wins = time_us < _expanded_us(*shape, matrices) if itemsize == 2 else rows <= _MOST_FP32_ROWS
    return route if wins else None


def _time_us(gpu: Gpu, rows: int, outputs: int, blocks: int, matrices: int) -> float:
    shape = (gpu, rows, outputs, blocks * BLOCK)
    return min(_expanded_us(*shape, matrices), *(time_us for time_us, _ in _times(*shape, 2, matrices)))


def choose_parts(
    gpu: Gpu, rows: int, outputs: int, blocks: int, itemsize: int, matrices: int = 1
) -> list[tuple[Route, int]]:
    """Return routes with their rows. A few rows beyond whole tiles may cost less in a launch of their own."""
    divisions, extra = [[rows]], rows % _LARGE_TILE_ROWS
    if itemsize == 2 and 0 < extra <= _MOST_EXTRA_ROWS < rows:
        divisions.append([rows - extra, extra])
    division = min(divisions, key=lambda counts: sum(_time_us(gpu, n, outputs, blocks, matrices) for n in counts))
    chosen = [choose_linear(gpu, count, outputs, blocks, itemsize, matrices) for count in division]
    if len(chosen) > 1 and (
        None in chosen or isinstance(chosen[1], (WgmmaGemm, GroupedGemm))
    ):  # only the first part is arranged
        chosen, division = [choose_linear(gpu, rows, outputs, blocks, itemsize, matrices)], [rows]
    return [(route, count) for route, count in zip(chosen, division, strict=True) if route]


def can_overlap_down(gpu: Gpu, route: Route, blocks: int) -> bool:
    """Whether an MLP's down projection may start during gate and up.

    Its blocks take the first free places. Behind an uneven last wave, those are two on the same SM.
    """
    return not isinstance(route, MmaGemm) or blocks <= gpu.sm_count
