"""Pure functions from a product's shape and the card to its route. None stands for cuBLAS.

The limits and times are an H200's. Other cards have the same limits, and only `Direct`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from ridgeline.runtime.device import HOPPER, Card
from ridgeline.runtime.driver import BOX_VALUES
from ridgeline.runtime.launch import WARP, ceil_div

BAND_ROWS = 4096  # that stay in L2 while the weights go by
_GROUP_ROWS, _GROUP_THREADS = 64, 128
_LINE_BYTES = 2 * BOX_VALUES
_STAGE_ALIGNMENT = 1024
_FETCHED_BYTES = 3 * 2 * 16  # by each thread that multiplies, for GRADIENT


class Mode(Enum):
    """As in epilogue.cuh."""

    HIDDEN = "HIDDEN"
    LINEAR = "LINEAR"
    GRADIENT = "GRADIENT"

    @property
    def matrices(self) -> int:
        return 2 if self is Mode.HIDDEN else 1


@dataclass(frozen=True)
class Direct:
    """The parameters of skinny_gemm.cu."""

    rows: int
    width: int
    warps: int
    depth: int
    resident: int
    aligned: bool = True

    name = "skinny_gemm"

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def shared_bytes(self, mode: Mode) -> int:
        return 4 * self.warps * self.rows * (self.width + 4)


@dataclass(frozen=True)
class Pipeline:
    """The parameters of persistent_gemm.cu."""

    rows: int
    width: int
    slabs: int
    stages: int
    cluster: int = 1

    name = "persistent_gemm"

    @property
    def threads(self) -> int:
        return 3 * _GROUP_THREADS if self.rows > _GROUP_ROWS else _GROUP_THREADS + WARP

    def shared_bytes(self, mode: Mode) -> int:
        fetched = ceil_div(self.rows, _GROUP_ROWS) * _GROUP_THREADS * _FETCHED_BYTES * (mode is Mode.GRADIENT)
        return self.stages * self.slabs * (self.rows + self.width) * _LINE_BYTES + fetched + _STAGE_ALIGNMENT


Route = Direct | Pipeline


_FEW_ROWS = 16
_SMALL_WEIGHTS = 2**20  # values, below which a pipeline takes longer to start than `Direct` to finish
_SMALL_PRODUCT = 2**27  # multiplications with one matrix, up to which `Direct` wins with any rows
_SMALL_LINEAR, _SMALL_LINEAR_ROWS = 2**30, 512  # beyond these cuBLAS's plain product is as fast as the pipeline
_PAIRED_ROWS, _PAIRED_WIDTH = 1024, 192  # from which two blocks share their weights

DIRECT = (Direct(8, 16, 8, 4, 2), Direct(16, 16, 8, 2, 2), Direct(32, 32, 4, 1, 2))
PIPELINES = (
    *(Pipeline(16, 16, 4, 12), Pipeline(16, 32, 4, 9), Pipeline(16, 64, 2, 11)),
    *(Pipeline(32, 32, 4, 7), Pipeline(32, 64, 2, 9)),
    *(Pipeline(64, 32, 4, 4), Pipeline(64, 64, 2, 7), Pipeline(128, 64, 2, 4), Pipeline(128, 128, 1, 7)),
    *(Pipeline(128, 160, 1, 6), Pipeline(128, 192, 1, 5), Pipeline(128, 224, 1, 5), Pipeline(128, 256, 1, 4)),
)
GRADIENT_PIPELINES = (Pipeline(128, 128, 1, 6), Pipeline(128, 192, 1, 5), Pipeline(128, 256, 1, 4))


def _tiles(route: Pipeline, rows: int, lines: int) -> int:
    return ceil_div(rows, route.rows) * ceil_div(lines, route.width)


def _time_us(route: Pipeline, card: Card, rows: int, lines: int, inputs: int) -> float:
    """A multiprocessor's products or copies, or all of them waiting for memory, and then the tiles' ends."""
    tiles, slabs = _tiles(route, rows, lines), ceil_div(inputs, BOX_VALUES * route.slabs) * route.slabs
    waves = ceil_div(tiles, card.multiprocessors)
    products_us = 0.00125 * ceil_div(route.rows, _GROUP_ROWS) * (route.width + 12)  # narrow tiles take more power
    copies_us = 0.0012 * (route.rows + route.width) + 0.065 / route.slabs
    memory_us = lines * slabs * _LINE_BYTES / 4.4e6 * (1 + 0.11 / route.slabs)  # longer runs of a line come faster
    memory_us += tiles * slabs * route.rows * _LINE_BYTES / 125e6  # the activations, from L2
    return max(waves * slabs * max(products_us, copies_us), memory_us) + 0.25 * waves + 0.01 * route.width


def _pipeline(card: Card, mode: Mode, rows: int, outputs: int, inputs: int) -> Pipeline | None:
    is_small = rows <= _SMALL_LINEAR_ROWS and rows * outputs * inputs <= _SMALL_LINEAR
    if (mode is Mode.LINEAR and rows > _GROUP_ROWS and not is_small) or (
        mode is Mode.GRADIENT and rows <= 2 * _GROUP_ROWS
    ):
        return None
    lines, listed = mode.matrices * outputs, GRADIENT_PIPELINES if mode is Mode.GRADIENT else PIPELINES
    fitting = (route for route in listed if route.rows >= min(rows, _GROUP_ROWS))
    best = min(fitting, key=lambda route: _time_us(route, card, rows, lines, inputs))
    if mode is Mode.GRADIENT and 3 * _tiles(best, rows, lines) < 2 * card.multiprocessors:
        return None  # an elementwise pass has the whole card for what these few blocks would end with
    paired = best.width >= _PAIRED_WIDTH and rows >= _PAIRED_ROWS and ceil_div(rows, best.rows) % 2 == 0
    return replace(best, cluster=2) if paired else best


def _direct(card: Card, mode: Mode, rows: int, values: int, itemsize: int, aligned: bool) -> Direct | None:
    is_small = rows * values * itemsize <= 2 * _SMALL_PRODUCT
    if not aligned:
        wins = is_small if rows > _FEW_ROWS else rows > 1 or values <= _SMALL_WEIGHTS
    else:
        wins = is_small or rows <= _FEW_ROWS * mode.matrices
    if mode is Mode.GRADIENT or not wins:
        return None
    route = next((route for route in DIRECT if route.rows >= rows), DIRECT[-1])
    depth = 1 if not aligned else min(route.depth, 2) if itemsize > 2 else route.depth  # both need more registers
    return replace(route, depth=depth, aligned=aligned, resident=route.resident if card.architecture == HOPPER else 1)


def choose(card: Card, mode: Mode, rows: int, outputs: int, inputs: int, itemsize: int, aligned: bool) -> Route | None:
    """`aligned` says that all lines of weights and activations consist of whole, aligned vectors."""
    values = outputs * inputs
    is_brief = rows <= DIRECT[0].rows or (rows <= _FEW_ROWS and values <= _SMALL_WEIGHTS)
    if card.architecture == HOPPER and itemsize == 2 and aligned and not is_brief:
        return _pipeline(card, mode, rows, outputs, inputs)
    return _direct(card, mode, rows, values, itemsize, aligned)
