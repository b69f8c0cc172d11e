"""The transform in PyTorch: products with small factors of the matrix, a chunk of rows at a time."""

from __future__ import annotations

from array import array
from functools import cache

import torch
from torch import Tensor

from ridgeline.ops.hadamard import calls, matrices
from ridgeline.ops.hadamard.calls import HadamardCall
from ridgeline.runtime.dispatch import needs_gradients
from ridgeline.runtime.layouts import flat_rows, with_leading_axes, working_dtype
from ridgeline.runtime.torch_private import is_transformed

_CPU_CHUNK_VALUES, _CHUNK_VALUES = 2**17, 2**24  # the first stays in cache
_FACTOR_BITS = 5
_LEAST_FACTOR_BITS = 3  # beside a core, since products with fewer columns are slow


@cache
def _entries(order: int, power: int, transposed: bool) -> array[int]:
    side = range(2**power)
    rows = [[(-1) ** (i & j).bit_count() for j in side] for i in side]
    return array("b", [a * b for outer in matrices.core(order, transposed) for row in rows for a in outer for b in row])


def _factors(size: int, inverse: bool, x: Tensor) -> list[Tensor]:
    """Return the matrices whose Kronecker product is the transform's."""
    order, power = matrices.factors(size)
    count = -(-power // _FACTOR_BITS)
    shapes = ([(order, 0)] if order > 1 else []) + [(1, (power + i) // count) for i in range(count)]
    return [
        torch.frombuffer(_entries(*shape, inverse), dtype=torch.int8)
        .to(x.device, working_dtype(x), non_blocking=True)
        .view(shape[0] << shape[1], -1)
        for shape in (shapes if power >= _LEAST_FACTOR_BITS else [(order, power)])
    ]


def hadamard(call: HadamardCall) -> list[Tensor]:
    x, size = call.x, calls.size_of(call)
    if x.numel() == 0:
        return [x.clone(memory_format=torch.contiguous_format)]
    first_scale, last_scale = calls.split_scale(call.scale, size, x.dtype)
    first, *others = _factors(size, call.inverse, x)
    *outer, inner = first * first_scale, *others
    flips = None if call.signs is None else torch.where(call.signs.signbit(), -1, 1).to(inner.dtype)

    def transform(rows: Tensor) -> Tensor:
        y, columns = rows.to(inner.dtype) if flips is None or call.inverse else rows * flips, size
        for factor in outer:
            columns //= len(factor)
            y = factor @ y.reshape(-1, len(factor), columns)
        return (y.reshape(-1, len(inner)) @ inner.T).view(rows.shape)

    last = flips * last_scale if flips is not None and call.inverse else last_scale
    rows = x.reshape(-1, size) if call.signs is None or len(call.signs) == size else flat_rows(x)
    step = max((_CPU_CHUNK_VALUES if x.is_cpu else _CHUNK_VALUES) // rows.shape[1], 1)
    if needs_gradients(call) or is_transformed(call):
        y = torch.cat([(transform(chunk) * last).to(x.dtype) for chunk in rows.split(step)])
        return [with_leading_axes(y.view(-1, x.shape[-1]), x)]
    y = calls.results(call)["y"]
    for chunk, target in zip(rows.split(step), y.view(rows.shape).split(step), strict=True):
        torch.mul(transform(chunk), last, out=target)
    return [y]
