"""A pure function from a transform's size and the GPU to its passes. The shapes were the fastest on an H200."""

from __future__ import annotations

from functools import cache

from ridgeline.ops.hadamard import matrices, phases
from ridgeline.ops.hadamard.phases import Pass, Prefetch, Shape
from ridgeline.runtime.device import HOPPER, Gpu

_CHUNK_VALUES = 2**23  # between two passes, in float32; fewer take more launches, and more are no faster
_COLUMN_THREADS = 128
_COLUMN_BITS = 5  # that the second pass mixes, unless the first would then outgrow some GPU
_LARGEST_FIRST_POWER = 14

_IN_L2, _IN_REGISTERS = Prefetch.CACHE, Prefetch.REGISTERS

# For each order of the core, by the largest power that a shape takes.
_SHORT_HALF = {
    2: Shape(2, 1, 64, 8, _IN_L2, tile_bits=9),
    4: Shape(3, 1, 64, 8, _IN_L2, tile_bits=9),
    6: Shape(3, 1, 64, 7, _IN_L2, tile_bits=10),
    7: Shape(4, 1, 64, 7, _IN_L2, tile_bits=10),
}
_LARGEST_HALF = Shape(7, 2, 256, 1, _IN_REGISTERS)
_HALF = {
    1: {
        8: Shape(4, 2, 128, tile_bits=11),
        12: Shape(5, 2, 128, 6, _IN_L2, tile_bits=12),
        13: Shape(6, 2, 128, 4, _IN_L2),
        14: Shape(6, 1, 256, 2, _IN_L2),
        15: Shape(5, 2, 512, 1, _IN_REGISTERS, last_bits=3),
    },
    12: {
        **_SHORT_HALF,
        8: Shape(5, 1, 96, 8, _IN_L2),
        9: Shape(6, 1, 96, 7, _IN_L2),
        10: Shape(6, 1, 192, 3, _IN_L2),
        11: _LARGEST_HALF,
        12: Shape(7, 1, 384, 1, _IN_L2),
    },
    20: {
        **_SHORT_HALF,
        9: Shape(6, 1, 160, 4, _IN_L2),
        10: Shape(6, 1, 320, 2, _IN_L2),
        11: Shape(7, 1, 320, 1, _IN_L2),
    },
    28: {
        **_SHORT_HALF,
        8: Shape(4, 1, 64, 6, _IN_L2, tile_bits=10, last_bits=0),
        9: Shape(6, 1, 256, 2, _IN_L2),
        10: _LARGEST_HALF,
    },
}
_SHORT_SINGLE = {4: Shape(2, 1, 128, 4, _IN_L2, tile_bits=9), 7: Shape(3, 1, 64, 8, tile_bits=9, last_bits=0)}
_LONG_SINGLE = {8: Shape(5, 0, 256, 4), 9: Shape(6, 0, 256, 2), 10: Shape(6, 0, 512, 1, _IN_L2)}
_SINGLE = {
    1: {
        8: Shape(3, 2, 128, tile_bits=10),
        12: Shape(5, 2, 128, tile_bits=12),
        13: Shape(5, 2, 256, 4, last_bits=3),
        14: Shape(5, 2, 512, 2, last_bits=3),
        15: Shape(5, 0, 1024, last_bits=5),
    },
    12: _SHORT_SINGLE | {9: Shape(5, 0, 192, 5), 10: _LONG_SINGLE[9], 11: _LONG_SINGLE[10]},
    20: _SHORT_SINGLE | _LONG_SINGLE,
    28: _SHORT_SINGLE | _LONG_SINGLE,
}
# These have just enough registers for a plain call on Hopper. Signs, gaps and other GPUs need more.
_FEWER_BLOCKS = {
    _SHORT_HALF[6]: 6,
    _SHORT_HALF[7]: 6,
    _HALF[12][9]: 5,
    _HALF[12][10]: 2,
    _HALF[20][9]: 3,
    _SHORT_SINGLE[7]: 4,
    _LONG_SINGLE[8]: 3,
    _SINGLE[12][9]: 4,
}
_ROOMIER = {shape: shape._replace(blocks_per_sm=blocks) for shape, blocks in _FEWER_BLOCKS.items()}
_ROOMIER |= {_HALF[20][10]: _LARGEST_HALF, _LARGEST_HALF: _LARGEST_HALF._replace(stored_bits=1)}


def _one_pass(gpu: Gpu, order: int, power: int, element_bytes: int, is_plain: bool) -> Pass | None:
    for largest, shape in (_HALF if element_bytes == 2 else _SINGLE)[order].items():
        if power <= largest:
            fits = is_plain and gpu.architecture == HOPPER
            found = phases.whole(order, power, element_bytes, shape if fits else _ROOMIER.get(shape, shape))
            return found if found.shared_bytes <= gpu.shared_bytes else None
    return None


@cache
def choose(gpu: Gpu, size: int, element_bytes: int, is_plain: bool) -> tuple[Pass, ...]:
    """Return one pass if shared memory can hold a transform in float32, and else two."""
    order, power = matrices.factors(size)
    if found := _one_pass(gpu, order, power, element_bytes, is_plain):
        return (found,)
    done = min((size - 1).bit_length() - _COLUMN_BITS, _LARGEST_FIRST_POWER)
    return *choose(gpu, 2**done, element_bytes, is_plain), phases.columns(order, power, done, _COLUMN_THREADS)


def chunk(size: int) -> int:
    """Return how many values go through two passes at a time."""
    return _CHUNK_VALUES // size * size
