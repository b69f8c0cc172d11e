"""Pure functions from a product's shape and the card to its route.

Beyond one row, each candidate has the times that one block of threads took on an H200, and the one with the shortest
queue on a multiprocessor wins. Other cards choose likewise among the candidates that they can run.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES
from ridgeline.runtime.device import HOPPER, Card
from ridgeline.runtime.launch import VECTOR_BYTES, WARP, ceil_div

GROUP_STEP = 128  # values of K that a warpgroup takes at a time
_VECTOR_STEP_BLOCKS, _VECTOR_WARPS = 16, 16  # the second are those that a multiprocessor has registers for
_FEWEST_STAGES = 2
_MOST_FP32_ROWS = 256  # beyond that, PyTorch's product can use TF32 if the user allows it
_LARGE_TILE_ROWS, _MOST_EXTRA_ROWS = 128, 16
_SUM_BYTES, _SUM_PADDING = 4, 4


def _partials_bytes(parts: int, rows: int, outputs: int) -> int:
    return _SUM_BYTES * parts * rows * (outputs + _SUM_PADDING)


@dataclass(frozen=True)
class Vector:
    """The parameters of gemv.cu."""

    warps: int
    resident: int  # blocks on a multiprocessor, which limits the registers

    name = "gemv"
    outputs = 16
    rows = 1

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def shared_bytes(self, itemsize: int) -> int:
        return self.warps * (4 * 10 * VECTOR_BYTES + _SUM_BYTES * self.outputs)


@dataclass(frozen=True)
class Tiles:
    """The parameters of mma_gemm.cu."""

    outputs: int
    rows: int
    steps: int
    stages: int
    resident: int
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
class Groups:
    """The parameters of wgmma_gemm.cu."""

    outputs: int
    rows: int
    k_groups: int
    stages: int
    depth: int

    name = "wgmma_gemm"

    @property
    def threads(self) -> int:
        return self.outputs // 16 * self.k_groups * WARP

    def shared_bytes(self, itemsize: int) -> int:
        ring = self.stages * self.k_groups * self.rows * GROUP_STEP * itemsize
        return max(ring, _partials_bytes(self.k_groups, self.rows, self.outputs)) + 2 * VECTOR_BYTES * self.stages


Route = Vector | Tiles | Groups


class Candidate(NamedTuple):
    route: Tiles | Groups
    start_us: float  # of a launch
    block_us: float
    us_a_1024: float  # values of K, in one block

    def time_us(self, card: Card, rows: int, outputs: int, width: int) -> float:
        blocks = ceil_div(rows, self.route.rows) * ceil_div(outputs, self.route.outputs)
        return self.start_us + ceil_div(blocks, card.multiprocessors) * (self.block_us + self.us_a_1024 * width / 1024)


_HALF_CANDIDATES = (
    Candidate(Tiles(16, 8, steps=2, stages=3, resident=3), 1.9, 0.7, 0.36),
    Candidate(Tiles(32, 8, steps=2, stages=3, resident=2), 2.2, 0.8, 0.6),
    Candidate(Tiles(64, 8, steps=1, stages=3, resident=2), 2.4, 0.4, 1.26),
    Candidate(Tiles(32, 16, steps=1, stages=4, resident=2), 2.5, 0.65, 0.83),
    Candidate(Tiles(64, 16, steps=1, stages=3, resident=2), 2.4, 0.9, 1.44),
    Candidate(Tiles(32, 32, steps=1, stages=4, resident=1), 1.1, 2.3, 1.16),
    Candidate(Tiles(64, 32, steps=1, stages=3, resident=1), 0.5, 3.2, 1.99),
    Candidate(Tiles(32, 64, steps=1, stages=3, resident=1), 1.0, 2.7, 1.94),
    Candidate(Groups(64, 64, k_groups=4, stages=3, depth=3), 1.5, 4.5, 2.3),
    Candidate(Groups(128, 64, k_groups=2, stages=4, depth=4), 1.5, 5.5, 3.7),
    Candidate(Groups(64, 128, k_groups=2, stages=3, depth=3), 1.5, 4.7, 4.05),
    Candidate(Groups(128, 128, k_groups=2, stages=3, depth=1), 1.5, 6.8, 6.4),
    Candidate(Groups(128, 256, k_groups=1, stages=3, depth=1), 1.5, 7.5, 10.8),
)
_SINGLE_CANDIDATES = (
    Candidate(Tiles(32, 8, steps=1, stages=4, resident=2), 3.1, 0.3, 1.19),
    Candidate(Tiles(64, 8, steps=1, stages=3, resident=2), 2.7, 0.6, 1.85),
    Candidate(Tiles(64, 16, steps=1, stages=3, resident=1), 0.5, 2.9, 2.73),
)


def candidates(card: Card, itemsize: int) -> Iterator[Candidate]:
    """Yield those that the card can run, with fewer stages where it has less shared memory."""
    for candidate in _HALF_CANDIDATES if itemsize == 2 else _SINGLE_CANDIDATES:
        route = candidate.route
        if isinstance(route, Groups):
            yield from [candidate] if card.architecture == HOPPER else []
            continue
        if card.architecture != HOPPER:
            route = replace(route, resident=1)  # other cards need more registers
        while route.shared_bytes(itemsize) > card.shared_bytes and route.stages >= _FEWEST_STAGES:
            route = replace(route, stages=route.stages - 1)
        if route.stages >= _FEWEST_STAGES:
            yield candidate._replace(route=route)


def _expanded_us(card: Card, rows: int, outputs: int, width: int, matrices: int) -> float:
    """Dequantising, then a product that is bound by reading the weights or by the tensor cores."""
    activation_us = 2 + rows * outputs * 3 / 4e6 if matrices > 1 else 0
    return 5 * matrices + outputs * width / 2**20 / card.multiprocessors * (82 + max(79, 0.34 * rows)) + activation_us


def choose_vector(card: Card, outputs: int, blocks: int) -> Vector:
    """Divide K among as many warps as have work and can all run at once."""
    room = _VECTOR_WARPS * card.multiprocessors // max(ceil_div(outputs, Vector.outputs), 1)
    warps = next((n for n in (8, 4) if n <= room and n // 2 * _VECTOR_STEP_BLOCKS < blocks), 2)
    return Vector(warps, _VECTOR_WARPS // warps)


def choose_linear(card: Card, rows: int, outputs: int, blocks: int, itemsize: int, matrices: int = 1) -> Route | None:
    """Return None where the weights are to be expanded for PyTorch's product. `outputs` are those of all matrices."""
    if rows == 1 and itemsize == 2:
        return choose_vector(card, outputs, blocks)
    shape = (card, rows, outputs, blocks * BLOCK)
    best = min(candidates(card, itemsize), key=lambda candidate: candidate.time_us(*shape))
    wins = best.time_us(*shape) < _expanded_us(*shape, matrices) if itemsize == 2 else rows <= _MOST_FP32_ROWS
    return best.route if wins else None


def _time_us(card: Card, rows: int, outputs: int, blocks: int, matrices: int) -> float:
    shape = (card, rows, outputs, blocks * BLOCK)
    return min(_expanded_us(*shape, matrices), *(candidate.time_us(*shape) for candidate in candidates(card, 2)))


def choose_parts(
    card: Card, rows: int, outputs: int, blocks: int, itemsize: int, matrices: int = 1
) -> list[tuple[Route, int]]:
    """Return routes with their rows. A few rows beyond whole tiles may cost less in a launch of their own."""
    divisions, extra = [[rows]], rows % _LARGE_TILE_ROWS
    if itemsize == 2 and 0 < extra <= _MOST_EXTRA_ROWS < rows:
        divisions.append([rows - extra, extra])
    division = min(divisions, key=lambda counts: sum(_time_us(card, n, outputs, blocks, matrices) for n in counts))
    chosen = [choose_linear(card, count, outputs, blocks, itemsize, matrices) for count in division]
    if len(chosen) > 1 and (None in chosen or isinstance(chosen[1], Groups)):  # only the first part is arranged
        chosen, division = [choose_linear(card, rows, outputs, blocks, itemsize, matrices)], [rows]
    return [(route, count) for route, count in zip(chosen, division, strict=True) if route]


def admits_down(card: Card, route: Route, blocks: int) -> bool:
    """Whether an MLP's down projection may start during gate and up.

    Its blocks take the first free places. Behind an uneven last wave, those are two on the same multiprocessor.
    """
    return not isinstance(route, Tiles) or blocks <= card.multiprocessors
