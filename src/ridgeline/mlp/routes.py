"""Pure functions from a product's shape and the card to its route. None stands for cuBLAS."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from ridgeline.runtime.device import HOPPER, Card
from ridgeline.runtime.driver import BOX_VALUES
from ridgeline.runtime.launch import WARP

_GROUP_ROWS, _GROUP_THREADS = 64, 128
_LINE_BYTES = 2 * BOX_VALUES
_STAGE_ALIGNMENT = 1024


class Mode(Enum):
    """As in finish.cuh."""

    HIDDEN = "HIDDEN"
    LINEAR = "LINEAR"
    GRADIENT = "GRADIENT"

    @property
    def matrices(self) -> int:
        return 2 if self is Mode.HIDDEN else 1


@dataclass(frozen=True)
class Direct:
    """The parameters of direct.cu."""

    rows: int
    width: int
    warps: int
    depth: int
    resident: int
    aligned: bool = True

    name = "direct"

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def shared_bytes(self) -> int:
        return 4 * self.warps * self.rows * (self.width + 4)


@dataclass(frozen=True)
class Pipeline:
    """The parameters of pipeline.cu."""

    rows: int
    width: int
    slabs: int
    stages: int
    cluster: int = 1

    name = "pipeline"

    @property
    def threads(self) -> int:
        return 3 * _GROUP_THREADS if self.rows > _GROUP_ROWS else _GROUP_THREADS + WARP

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.slabs * (self.rows + self.width) * _LINE_BYTES + _STAGE_ALIGNMENT


Route = Direct | Pipeline


def band(route: Pipeline, inputs: int) -> int:
    return max(2048 // (route.rows * route.cluster), 1)


def choose(card: Card, mode: Mode, rows: int, outputs: int, inputs: int, itemsize: int, aligned: bool) -> Route | None:
    if card.architecture == HOPPER and itemsize == 2 and aligned:
        return Pipeline(128, 256, 1, 4, 2)
    return Direct(8, 16, 4, 2, 4, aligned) if mode is not Mode.GRADIENT else None
