"""A pure function from a transform's size and the card to its passes. The shapes were the fastest on an H200."""

from __future__ import annotations

from functools import cache

from ridgeline.hadamards import matrices, phases
from ridgeline.hadamards.phases import Ahead, Pass, Shape
from ridgeline.runtime.device import Card

_CHUNK_VALUES = 2**23  # between two passes, in float32, so that L2 holds most of them
_COLUMN_THREADS = 128
_COLUMN_BITS = 5  # that the second pass mixes, unless the first would then outgrow some card
_LARGEST_FIRST_POWER = 14

# By the largest power that each takes.
_HALF = {
    1: {
        8: Shape(4, 2, 128, tile_bits=11),
        12: Shape(5, 2, 128, tile_bits=12),
        13: Shape(6, 2, 128, 4, ahead=Ahead.CACHE),
        14: Shape(6, 1, 256, 2, ahead=Ahead.CACHE),
        15: Shape(7, 2, 256, ahead=Ahead.REGISTERS),
    },
    12: {
        8: Shape(5, 1, 96, 8, ahead=Ahead.CACHE),
        9: Shape(6, 1, 96, 7, ahead=Ahead.CACHE),
        10: Shape(6, 1, 192, 3, ahead=Ahead.CACHE),
        11: Shape(7, 2, 256, ahead=Ahead.REGISTERS),
    },
    20: {9: Shape(6, 1, 160, 4, ahead=Ahead.CACHE), 10: Shape(6, 1, 320, 2, ahead=Ahead.CACHE)},
    28: {9: Shape(6, 1, 256, 2, ahead=Ahead.CACHE), 10: Shape(7, 2, 256, ahead=Ahead.REGISTERS)},
}
_SHORT_HALF = {2: Shape(2, 1, 64, 8, 9), 4: Shape(3, 1, 64, 8, 9), 6: Shape(3, 1, 64, 7, 10), 7: Shape(4, 1, 64, 7, 10)}
_SINGLE = {
    1: {
        8: Shape(3, 2, 128, tile_bits=10),
        12: Shape(5, 2, 128, tile_bits=12),
        13: Shape(5, 2, 256, 4, last_bits=3),
        14: Shape(5, 2, 512, 2, last_bits=3),
        15: Shape(5, 0, 1024, last_bits=5),
    },
    12: {9: Shape(5, 0, 192, 5), 10: Shape(6, 0, 256, 2), 11: Shape(6, 0, 512, ahead=Ahead.CACHE)},
    20: {8: Shape(5, 0, 256, 4), 9: Shape(6, 0, 256, 2), 10: Shape(6, 0, 512, ahead=Ahead.CACHE)},
    28: {8: Shape(5, 0, 256, 4), 9: Shape(6, 0, 256, 2), 10: Shape(6, 0, 512, ahead=Ahead.CACHE)},
}
_SHORT_SINGLE = {4: Shape(2, 1, 128, 4, 9), 7: Shape(3, 1, 64, 8, 9, last_bits=0)}


def _one_pass(card: Card, order: int, power: int, element_bytes: int) -> Pass | None:
    shapes, short = (_HALF, _SHORT_HALF) if element_bytes == 2 else (_SINGLE, _SHORT_SINGLE)
    for largest, shape in (shapes[order] if order == 1 else short | shapes[order]).items():
        if power <= largest:
            found = phases.whole(order, power, element_bytes, shape)
            return found if found.shared_bytes <= card.shared_bytes else None
    return None


@cache
def choose(card: Card, size: int, element_bytes: int, is_plain: bool = True) -> tuple[Pass, ...]:
    """Return one pass if shared memory can hold a transform in float32, and else two."""
    order, power = matrices.factors(size)
    if found := _one_pass(card, order, power, element_bytes):
        return (found,)
    done = min((size - 1).bit_length() - _COLUMN_BITS, _LARGEST_FIRST_POWER)
    return *choose(card, 2**done, element_bytes), phases.columns(order, power, done, _COLUMN_THREADS)


def chunk(size: int) -> int:
    """Return how many values go through two passes at a time."""
    return _CHUNK_VALUES // size * size
