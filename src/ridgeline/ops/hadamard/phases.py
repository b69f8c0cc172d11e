"""Divide a transform's butterflies among the phases of transform.cu. Bits are those of a value's index in its tile."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ridgeline.runtime.launch import VECTOR_BYTES

_WARP_BITS, _CACHE_LINE_BITS = 5, 3  # of a lane's number: all, and those that share a cache line
_SHARED_VECTOR_BITS = 2
_BANKS, _PADDING = 32, 4  # as in phases.cuh
_LEAST_DIRECT_POWER = 5  # below it, the core's phase would store parts of cache lines


class Prefetch(Enum):
    """As in transform.cu."""

    NOTHING = 0
    REGISTERS = 1
    CACHE = 2


class Shape(NamedTuple):
    """The choices that are made by measurement."""

    first_bits: int  # that a thread holds in the first phase
    stored_bits: int  # the lowest ones, which it holds in the last phase so that its stores are wide
    threads: int
    blocks_per_sm: int = 1  # blocks that an SM must have registers for
    prefetch: Prefetch = Prefetch.NOTHING
    tile_bits: int = 0  # a tile has at least 2 to this power values, times a core's order over 4
    last_bits: int = 6  # the most that the last phase mixes; a phase before it takes the rest


@dataclass(frozen=True)
class Phase:
    """A thread holds the values whose indices differ in the bits `held`, and mixes the bits `mixed` of those."""

    held: tuple[int, ...]
    mixed: tuple[int, ...] = ()
    has_core: bool = False


@dataclass(frozen=True)
class Pass:
    """The parameters of transform.cu."""

    order: int
    power: int
    tile: int
    threads: int
    phases: tuple[Phase, ...]
    blocks_per_sm: int = 1
    mixed_lanes: int = 0
    prefetch: Prefetch = Prefetch.NOTHING

    def groups(self, phase: Phase) -> int:
        return self.tile // (self.order if phase.has_core else 1) >> len(phase.held)

    @property
    def parts(self) -> int:
        """The blocks that share a tile."""
        return self.groups(self.phases[0]) // self.threads if len(self.phases) == 1 else 1

    def _padded(self, values: int) -> int:
        return values + (0 if (self.order << self.power) % _BANKS else values // _BANKS * _PADDING)

    @property
    def row_padding(self) -> int:
        """Puts short transforms an odd number of runs apart, a run being what the core's phase finds side by side."""
        run = max(2**self.power, _PADDING)
        is_short = self.order > 1 and run < _BANKS
        return (run - self._padded(self.order << self.power)) % (2 * run) if is_short else 0

    @property
    def shared_bytes(self) -> int:
        words = self._padded(self.tile) + self.tile // (self.order << self.power) * self.row_padding
        return 4 * words if len(self.phases) > 1 else 0


def whole(order: int, power: int, element_bytes: int, shape: Shape) -> Pass:
    """Return the pass that does all of a transform."""
    # A vector never spans two transforms, and without padding only four values at a time are free of bank conflicts.
    vector = min((VECTOR_BYTES // element_bytes).bit_length() - 1, power if order == 1 else max(power, 2))
    end = shape.first_bits + _CACHE_LINE_BITS
    held = (*range(vector), *range(vector + _CACHE_LINE_BITS, end))
    phases = [Phase(held, tuple(bit for bit in held if bit < power))]
    left = tuple(range(end, power))
    if middle := left[shape.last_bits :]:
        phases.append(Phase((*range(_SHARED_VECTOR_BITS), *middle), middle))
    low, late = tuple(range(min(shape.stored_bits, power))), left[: shape.last_bits]
    if order > 1 or late:
        phases.append(Phase((*low, *late), late, has_core=order > 1))
    if order > 1 and power < _LEAST_DIRECT_POWER:
        phases.append(Phase(tuple(range(vector))))
    tile = max(order << power, max(order // 4, 1) << max(shape.first_bits + _WARP_BITS, shape.tile_bits))
    mixed_lanes = 2 ** min(max(power - vector, 0), _CACHE_LINE_BITS) - 1
    return Pass(order, power, tile, shape.threads, tuple(phases), shape.blocks_per_sm, mixed_lanes, shape.prefetch)


def columns(order: int, power: int, done: int, threads: int) -> Pass:
    """Return the pass that finishes transforms whose lowest bits are `done`. It needs no shared memory."""
    left = tuple(range(done, power))
    return Pass(order, power, order << power, threads, (Phase((0, *left), left, has_core=order > 1),))
