"""A gated MLP whose frozen matrices have low-rank adapters (LoRA).

`x W^T + (x A^T) B^T` is `[x, x A^T] [W, B]^T`. So a copy of the weights with the adapters beside them lets the fused
kernels add those within their GEMMs, in both passes. Unlike a merged copy, it rounds nothing away.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ridgeline.ops.mlp import calls, chunks, library_gemm, portable, steps
from ridgeline.ops.mlp.calls import GateUpBackwardCall, GateUpCall, Matrix
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor
from ridgeline.runtime.dispatch import needs_gradients, unchecked
from ridgeline.runtime.layouts import flat_rows, with_leading_axes
from ridgeline.runtime.torch_private import unsafe_view

_RANK_MULTIPLE = 64  # keeps the rows of the copy aligned to whole cache lines
_COPYING_ROWS = 1024  # with fewer, copying the weights costs more than a pass over gate and up
_CHUNK_ROWS = 2**14


class LowRank(NamedTuple):
    """It adds `x @ A.T @ B.T`. A layer without an adapter has the rank 0."""

    A: Tensor
    B: Tensor


def _dense(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return NVFP4Tensor(*matrix[:3]).dequantize(dtype) if matrix.is_packed else matrix.weight


def _linear(x: Tensor, matrix: Matrix, adapter: LowRank) -> Tensor:
    return library_gemm.linear(x, matrix).addmm_(x @ adapter.A.T, adapter.B.T)


def _paired(factors: Sequence[Tensor], dtype: torch.dtype) -> list[LowRank]:
    return [LowRank(factors[i].to(dtype), factors[i + 1].to(dtype)) for i in range(0, len(factors), 2)]


def _gate_up(
    x: Tensor, matrices: Sequence[Matrix], adapters: list[LowRank], activation: int, saves: bool
) -> list[Tensor]:
    """Return the intermediate activations, and on request gate and up."""
    if len(x) < _COPYING_ROWS:
        gate, up = (_linear(x, matrices[i], adapters[i]) for i in range(2))
        hidden = portable.FUNCTIONS[calls.ACTIVATIONS[activation]](gate) * up
        return [hidden, gate, up] if saves else [hidden]
    first, second = (len(adapter.A) for adapter in adapters[:2])
    spare = -(first + second) % _RANK_MULTIPLE
    A = pad(torch.cat([adapters[0].A, adapters[1].A]), (0, 0, 0, spare))
    fields: list[Any] = [torch.cat([x, x @ A.T], 1), activation]
    for i, zeros in enumerate(((0, second + spare), (first, spare))):
        fields += Matrix(torch.cat([_dense(matrices[i], x.dtype), pad(adapters[i].B, zeros)], 1), bias=matrices[i].bias)
    return steps.GATE_UP(GateUpCall._make([*fields, saves]), unchecked)


def _gradients(
    x: Tensor, dy: Tensor, matrices: list[Matrix], adapters: list[LowRank], activation: int, saved: list[Tensor]
) -> list[Tensor]:
    """Return those of `x` and of the six factors."""

    def of_factors(index: int, inputs: Tensor, gradient: Tensor, narrow_gradient: Tensor) -> list[Tensor]:
        return [narrow_gradient.T @ inputs, gradient.T @ (inputs @ adapters[index].A.T)]

    saved = saved or _gate_up(x, matrices, adapters, activation, True)[1:]
    narrow, spare = dy @ adapters[2].B, -len(adapters[2].A) % _RANK_MULTIPLE
    down = Matrix(torch.cat([_dense(matrices[2], x.dtype), pad(adapters[2].A, (0, 0, 0, spare))]))
    fields = [torch.cat([dy, pad(narrow, (0, spare))], 1), activation, *down, *saved, True]
    *first, hidden = steps.BACKWARD(GateUpBackwardCall._make(fields), unchecked)
    last, found = of_factors(2, hidden, dy, narrow), [x.new_empty(x.shape)]
    del fields, down, hidden
    for i, gradient in enumerate(first):
        narrow = gradient @ adapters[i].B
        library_gemm.pull_back(gradient, matrices[i], found[0], add=i > 0).addmm_(narrow, adapters[i].A)
        found += of_factors(i, x, gradient, narrow)
    return found + last


class _FirstHalf(torch.autograd.Function):
    """Its backward pass is the whole MLP's. Its first result has no values, and only receives the output's gradient.

    So all is saved before the last GEMM, and activation checkpointing stops without running that again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Sequence[Matrix], activation: int, saves: bool, *factors: Tensor) -> Any:
        hidden, *saved = _gate_up(x, matrices, _paired(factors, x.dtype), activation, saves)
        # The matrices are saved as tensors, so that autograd notices a change in place.
        ctx.save_for_backward(x, *factors, *(part for matrix in matrices for part in matrix), *saved)
        ctx.activation, ctx.factors = activation, len(factors)
        ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        return x.new_empty(()).expand(len(x), len(matrices[2].weight)), hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, *rest = ctx.saved_tensors
        adapters = _paired([rest.pop(0) for _ in range(ctx.factors)], x.dtype)
        matrices = [Matrix(*(rest.pop(0) for _ in Matrix._fields)) for _ in adapters]
        with torch.autocast(x.device.type, enabled=False):
            dx, *dfactors = _gradients(x, dy, matrices, adapters, ctx.activation, rest)
        return dx, None, None, None, *dfactors


class _SecondHalf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, receiver: Tensor, hidden: Tensor, matrix: Matrix, adapter: LowRank, shape: Any) -> Tensor:
        ctx.shape = receiver.shape
        return unsafe_view(_linear(hidden, matrix, _paired(adapter, hidden.dtype)[0]), shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy.reshape(ctx.shape), None, None, None, None


def mlp(x: Tensor, matrices: Sequence[Matrix], adapters: Sequence[LowRank], activation: int, recompute: bool) -> Tensor:
    """The adapters keep their own dtype up to here, so that the chunks' gradients are added in that."""
    factors, outputs = [factor for adapter in adapters for factor in adapter], len(matrices[2].weight)
    saves = needs_gradients([x, *factors]) and not recompute

    def run(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
        halves = _FirstHalf.apply(rows, matrices, activation, saves, *factors)
        return _SecondHalf.apply(*halves, matrices[2], adapters[2], shape)

    rows, shape = flat_rows(x), (*x.shape[:-1], outputs)
    with torch.autocast(x.device.type, enabled=False):
        if len(rows) <= _CHUNK_ROWS:
            return run(rows, shape)
        sizes = [part.stop - part.start for part in chunks.split(len(rows), _CHUNK_ROWS)]
        return with_leading_axes(torch.cat([run(own, (len(own), outputs)) for own in rows.split(sizes)]), x)
