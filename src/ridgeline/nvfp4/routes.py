"""Pure functions from a product's shape and the card to its route."""

from __future__ import annotations

from dataclasses import dataclass

from ridgeline.nvfp4.calls import BLOCK, BLOCK_BYTES
from ridgeline.runtime.device import Card
from ridgeline.runtime.launch import WARP, ceil_div

EARLY_BYTES = 8 * 2**20
ADMIT = 1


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
    def shared_bytes(self) -> int:
        return self.warps * (4 * 10 * 16 + 4 * self.outputs)


@dataclass(frozen=True)
class Tiles:
    """The parameters of tiles.cu."""

    output_tiles: int
    row_tiles: int
    output_warps: int
    row_warps: int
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
        return 8 * self.row_tiles * self.row_warps

    @property
    def threads(self) -> int:
        return self.output_warps * self.row_warps * self.k_warps * WARP

    def shared_bytes(self, itemsize: int) -> int:
        blocks = 4 * self.k_warps * self.steps
        stage = self.outputs * (blocks * BLOCK_BYTES + 32 + (blocks | 16)) + self.rows * (blocks * BLOCK * itemsize + 16)
        return max(self.stages * stage, 4 * self.k_warps * self.rows * (self.outputs + 4))


def choose_vector(card: Card, outputs: int, blocks: int) -> Vector:
    return Vector(2, 4, 2, 4)


def choose_linear(card: Card, rows: int, outputs: int, blocks: int, itemsize: int) -> Vector | Tiles | None:
    if rows == 1 and itemsize == 2:
        return choose_vector(card, outputs, blocks)
    return Tiles(2, 2, 1, 1, 4, 1, 3) if rows <= 256 else None
