"""A layer's GEMMs through PyTorch, or through `nvfp4.linear` if its weights have 4 bits."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.ops.mlp.calls import Matrix
from ridgeline.ops.nvfp4.calls import LinearCall
from ridgeline.ops.nvfp4.operations import LINEAR
from ridgeline.runtime.dispatch import unchecked
from ridgeline.runtime.layouts import as_rows, flat_rows

# cuBLAS is several times slower on rows that are not aligned. From so many rows on, padding both operands costs less.
_ALIGNED_VALUES, _PADDED_ROWS = 8, 512


def _packed(x: Tensor, matrix: Matrix, transposed: bool) -> Tensor:
    bias = None if transposed else matrix.bias
    return LINEAR(LinearCall(x, matrix.weight, matrix.scales, matrix.global_scale, bias, transposed), unchecked)[0]


def linear(x: Tensor, matrix: Matrix, out: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, dense and not a view. There are no gradients."""
    if matrix.is_packed:
        return _packed(x, matrix, False) if out is None else out.copy_(_packed(x, matrix, False))
    out = x.new_empty((*x.shape[:-1], len(matrix.weight))) if out is None else out
    rows, weight, spare = flat_rows(x), matrix.weight, -x.shape[-1] % _ALIGNED_VALUES
    if spare and x.element_size() == 2 and len(rows) >= _PADDED_ROWS:
        rows, weight = pad(rows, (0, spare)), pad(weight, (0, spare))
    if matrix.bias is None:
        torch.mm(rows, weight.T, out=as_rows(out))
    else:
        torch.addmm(matrix.bias.to(x.dtype), rows, weight.T, out=as_rows(out))
    return out


def pull_back(dy: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> Tensor:
    """Write `dy @ weight` to `out`, or add it."""
    if matrix.is_packed:
        return (out.add_ if add else out.copy_)(_packed(dy, matrix, True))
    return out.addmm_(dy, matrix.weight, beta=add)


def stacked(gate: Matrix, up: Matrix) -> Matrix | None:
    """Return both as one matrix, if they lie side by side in one allocation."""
    first, second = gate.weight, up.weight
    if (
        second.data_ptr() != first.data_ptr() + first.nbytes
        or first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
        or not (first.is_contiguous() and second.is_contiguous())
        or any(part is not None for part in (*gate[1:], *up[1:]))
    ):
        return None
    outputs, inputs = first.shape
    return Matrix(first.as_strided((2 * outputs, inputs), (inputs, 1)))
