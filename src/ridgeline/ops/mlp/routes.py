"""Pure functions from a GEMM's shape and the GPU to its route. None stands for cuBLAS.

The limits and times are an H200's. Other GPUs have the same limits, and only `SkinnyGemm`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from ridgeline.runtime.device import HOPPER, Gpu
from ridgeline.runtime.driver import BOX_COLUMNS
from ridgeline.runtime.launch import WARP, ceil_div

RASTER_ROWS = 4096  # that stay in L2 while the weights go by
_WARPGROUP_ROWS, _WARPGROUP_THREADS = 64, 128
_BOX_ROW_BYTES = 2 * BOX_COLUMNS
_STAGE_ALIGNMENT = 1024
_FETCHED_BYTES = 3 * 2 * 16  # by each thread that multiplies, for BACKWARD


class Mode(Enum):
    """As in epilogue.cuh."""

    GATE_UP = "GATE_UP"
    LINEAR = "LINEAR"
    BACKWARD = "BACKWARD"

    @property
    def matrices(self) -> int:
        return 2 if self is Mode.GATE_UP else 1


@dataclass(frozen=True)
class SkinnyGemm:
    """The parameters of skinny_gemm.cu."""

    rows: int
    width: int
    warps: int
    prefetch_distance: int
    blocks_per_sm: int
    aligned: bool = True

    name = "skinny_gemm"

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def shared_bytes(self, mode: Mode) -> int:
        return 4 * self.warps * self.rows * (self.width + 4)


@dataclass(frozen=True)
class PersistentGemm:
    """The parameters of persistent_gemm.cu."""

    rows: int
    width: int
    k_chunks: int
    stages: int
    cluster: int = 1

    name = "persistent_gemm"

    @property
    def threads(self) -> int:
        return 3 * _WARPGROUP_THREADS if self.rows > _WARPGROUP_ROWS else _WARPGROUP_THREADS + WARP

    def shared_bytes(self, mode: Mode) -> int:
        consumers = ceil_div(self.rows, _WARPGROUP_ROWS) * _WARPGROUP_THREADS
        fetched = consumers * _FETCHED_BYTES if mode is Mode.BACKWARD else 0
        return self.stages * self.k_chunks * (self.rows + self.width) * _BOX_ROW_BYTES + fetched + _STAGE_ALIGNMENT


Route = SkinnyGemm | PersistentGemm


_FEW_ROWS = 16
_SMALL_WEIGHTS = 2**20  # values, below which `PersistentGemm` takes longer to start than `SkinnyGemm` to finish
_SMALL_GEMM = 2**27  # multiplications with one matrix, up to which `SkinnyGemm` wins with any rows
_SMALL_LINEAR, _SMALL_LINEAR_ROWS = 2**30, 512  # beyond these cuBLAS's plain GEMM is as fast as `PersistentGemm`
_PAIRED_ROWS, _PAIRED_WIDTH = 1024, 192  # from which two blocks share their weights

SKINNY_GEMMS = (SkinnyGemm(8, 16, 8, 4, 2), SkinnyGemm(16, 16, 8, 2, 2), SkinnyGemm(32, 32, 4, 1, 2))
PERSISTENT_GEMMS = (
    *(PersistentGemm(16, 16, 4, 12), PersistentGemm(16, 32, 4, 9), PersistentGemm(16, 64, 2, 11)),
    *(PersistentGemm(32, 32, 4, 7), PersistentGemm(32, 64, 2, 9)),
    *(
        PersistentGemm(64, 32, 4, 4),
        PersistentGemm(64, 64, 2, 7),
        PersistentGemm(128, 64, 2, 4),
        PersistentGemm(128, 128, 1, 7),
    ),
    *(
        PersistentGemm(128, 160, 1, 6),
        PersistentGemm(128, 192, 1, 5),
        PersistentGemm(128, 224, 1, 5),
        PersistentGemm(128, 256, 1, 4),
    ),
)
BACKWARD_GEMMS = (PersistentGemm(128, 128, 1, 6), PersistentGemm(128, 192, 1, 5), PersistentGemm(128, 256, 1, 4))


def _tiles(route: PersistentGemm, rows: int, weight_rows: int) -> int:
    return ceil_div(rows, route.rows) * ceil_div(weight_rows, route.width)


def _time_us(route: PersistentGemm, gpu: Gpu, rows: int, weight_rows: int, inputs: int) -> float:
    """An SM's WGMMAs or TMA loads, or all of them waiting for memory, and then the epilogues."""
    tiles, k_chunks = _tiles(route, rows, weight_rows), ceil_div(inputs, BOX_COLUMNS * route.k_chunks) * route.k_chunks
    waves = ceil_div(tiles, gpu.sm_count)
    wgmma_us = 0.00125 * ceil_div(route.rows, _WARPGROUP_ROWS) * (route.width + 12)  # narrow tiles take more power
    copies_us = 0.0012 * (route.rows + route.width) + 0.065 / route.k_chunks
    memory_us = (
        weight_rows * k_chunks * _BOX_ROW_BYTES / 4.4e6 * (1 + 0.11 / route.k_chunks)
    )  # longer runs of a row come faster
    memory_us += tiles * k_chunks * route.rows * _BOX_ROW_BYTES / 125e6  # the activations, from L2
    return max(waves * k_chunks * max(wgmma_us, copies_us), memory_us) + 0.25 * waves + 0.01 * route.width


def _persistent(gpu: Gpu, mode: Mode, rows: int, outputs: int, inputs: int) -> PersistentGemm | None:
    is_small = rows <= _SMALL_LINEAR_ROWS and rows * outputs * inputs <= _SMALL_LINEAR
    if (mode is Mode.LINEAR and rows > _WARPGROUP_ROWS and not is_small) or (
        mode is Mode.BACKWARD and rows <= 2 * _WARPGROUP_ROWS
    ):
        return None
    weight_rows, candidates = mode.matrices * outputs, BACKWARD_GEMMS if mode is Mode.BACKWARD else PERSISTENT_GEMMS
    fitting = (route for route in candidates if route.rows >= min(rows, _WARPGROUP_ROWS))
    best = min(fitting, key=lambda route: _time_us(route, gpu, rows, weight_rows, inputs))
    if mode is Mode.BACKWARD and 3 * _tiles(best, rows, weight_rows) < 2 * gpu.sm_count:
        return None  # an elementwise pass has the whole GPU for what these few blocks would end with
    paired = best.width >= _PAIRED_WIDTH and rows >= _PAIRED_ROWS and ceil_div(rows, best.rows) % 2 == 0
    return replace(best, cluster=2) if paired else best


def _skinny(gpu: Gpu, mode: Mode, rows: int, values: int, itemsize: int, aligned: bool) -> SkinnyGemm | None:
    is_small = rows * values * itemsize <= 2 * _SMALL_GEMM
    if not aligned:
        wins = is_small if rows > _FEW_ROWS else rows > 1 or values <= _SMALL_WEIGHTS
    else:
        wins = is_small or rows <= _FEW_ROWS * mode.matrices
    if mode is Mode.BACKWARD or not wins:
        return None
    route = next((route for route in SKINNY_GEMMS if route.rows >= rows), SKINNY_GEMMS[-1])
    prefetch_distance = (
        1 if not aligned else min(route.prefetch_distance, 2) if itemsize > 2 else route.prefetch_distance
    )  # both need more registers
    return replace(
        route,
        prefetch_distance=prefetch_distance,
        aligned=aligned,
        blocks_per_sm=route.blocks_per_sm if gpu.architecture == HOPPER else 1,
    )


def choose(gpu: Gpu, mode: Mode, rows: int, outputs: int, inputs: int, itemsize: int, aligned: bool) -> Route | None:
    """`aligned` says that all rows of weights and activations consist of whole, aligned vectors."""
    values = outputs * inputs
    is_brief = rows <= SKINNY_GEMMS[0].rows or (rows <= _FEW_ROWS and values <= _SMALL_WEIGHTS)
    if gpu.architecture == HOPPER and itemsize == 2 and aligned and not is_brief:
        return _persistent(gpu, mode, rows, outputs, inputs)
    return _skinny(gpu, mode, rows, values, itemsize, aligned)
