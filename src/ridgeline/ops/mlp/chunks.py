"""Divide rows into chunks, which bound the memory of the intermediate activations."""

from __future__ import annotations

from ridgeline.runtime.launch import ceil_div

_ROW_MULTIPLE = 256  # whole tiles, for these kernels and for cuBLAS
_FEWEST_ROWS = 2048  # GEMMs with fewer leave the GPU partly idle
_ALONE_VALUES, _SEVERAL_VALUES = 2**27, 2**25
_SEVERAL = 4
_LARGE_VALUES, _WIDE_OUTPUT = 2**24, 0.35
_HALVING_ROWS = 1.4  # for each input. With fewer, the weights' gradients set the peak, and halves would raise it


def split(rows: int, most: int) -> list[slice]:
    """Return the fewest chunks of at most `most` rows, as even as whole tiles allow. There is always one."""
    if rows <= most:
        return [slice(0, rows)]
    multiple = _ROW_MULTIPLE if most >= _ROW_MULTIPLE else 1
    size = multiple * ceil_div(rows, multiple * ceil_div(rows, most // multiple * multiple))
    return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]


def default_rows(rows: int, width: int, alone: bool) -> int:
    """Return a chunk's most rows. Its intermediate is `width` wide, and `alone` or beside several tensors like it."""
    width = max(width, 1)
    most = _ALONE_VALUES // width if alone else min(_SEVERAL_VALUES // width, ceil_div(rows, _SEVERAL))
    return max(ceil_div(most, _ROW_MULTIPLE) * _ROW_MULTIPLE, _FEWEST_ROWS)


def in_two(rows: int) -> list[slice]:
    return split(rows, ceil_div(rows, 2 * _ROW_MULTIPLE) * _ROW_MULTIPLE)


def is_crowded(rows: int, width: int, outputs: int) -> bool:
    """Whether large intermediates and the output exceed 45% of eager PyTorch's peak. Halving them costs about 1%."""
    return rows >= _FEWEST_ROWS and rows * width >= _LARGE_VALUES and outputs > _WIDE_OUTPUT * width


def halves(rows: int, inputs: int) -> list[slice]:
    """Return the parts of a backward pass that does not recompute."""
    return in_two(rows) if rows > max(_HALVING_ROWS * inputs, 2 * _FEWEST_ROWS) else [slice(0, rows)]
