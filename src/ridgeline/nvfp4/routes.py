"""Pure functions from a product's shape and the card to its route."""

from __future__ import annotations

from dataclasses import dataclass

from ridgeline.nvfp4.calls import BLOCK, BLOCK_BYTES
from ridgeline.runtime.device import Card
from ridgeline.runtime.launch import WARP, ceil_div

GROUP_STEP = 128
EARLY_BYTES = 8 * 2**20
ADMIT = 1
PFB = 128


@dataclass(frozen=True)
class Vector:
    """The parameters of vector.cu."""

    groups: int
    warps: int
    depth: int
    resident: int  # blocks on a multiprocessor, which limits the registers

    name = "vector"

    @property
    def outputs(self) -> int:
        return 8 * self.groups

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def shared_bytes(self, itemsize: int) -> int:
        return self.warps * (4 * 10 * 16 + 4 * self.outputs)


@dataclass(frozen=True)
class Tiles:
    """The parameters of tiles.cu."""

    output_tiles: int
    row_tiles: int
    output_warps: int
    k_warps: int
    steps: int
    stages: int
    resident: int = 1

    name = "tiles"

    @property
    def outputs(self) -> int:
        return 16 * self.output_tiles * self.output_warps

    @property
    def rows(self) -> int:
        return 8 * self.row_tiles

    @property
    def threads(self) -> int:
        return self.output_warps * self.k_warps * WARP

    def shared_bytes(self, itemsize: int) -> int:
        blocks = 4 * self.k_warps * self.steps
        stage = self.outputs * (blocks * BLOCK_BYTES + 32 + (blocks | 16)) + self.rows * blocks * BLOCK * itemsize
        return max(self.stages * stage, 4 * self.k_warps * self.rows * (self.outputs + 4))


@dataclass(frozen=True)
class Groups:
    """The parameters of groups.cu."""

    rows: int
    output_groups: int
    k_groups: int
    stages: int
    depth: int
    resident: int = 1

    name = "groups"

    @property
    def outputs(self) -> int:
        return 64 * self.output_groups

    @property
    def threads(self) -> int:
        return 4 * self.output_groups * self.k_groups * WARP

    def shared_bytes(self, itemsize: int) -> int:
        ring = self.stages * self.k_groups * self.rows * GROUP_STEP * itemsize
        return max(ring, 4 * self.k_groups * self.rows * (self.outputs + 4)) + 2 * 16 * self.stages


Route = Vector | Tiles | Groups


def choose_vector(card: Card, outputs: int, blocks: int) -> Vector:
    return Vector(2, 4, 2, 4)


def choose_linear(card: Card, rows: int, outputs: int, blocks: int, itemsize: int) -> Vector | Tiles | None:
    if rows == 1 and itemsize == 2:
        return choose_vector(card, outputs, blocks)
    return Tiles(2, 2, 1, 4, 1, 3) if rows <= 16 or itemsize == 4 and rows < 100 else Groups(32, 1, 2, 3, 3) if rows < 256 else None
