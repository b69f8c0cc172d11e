"""A gated MLP whose frozen matrices have low-rank adapters (LoRA).

`x W^T + (x A^T) B^T` is `[x, x A^T] [W, B]^T`. So a copy of the weights with the adapters beside them lets the fused
kernels add those within their GEMMs, in both passes. Unlike a merged copy, it rounds nothing away.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.ops.mlp import calls, chunks, library_gemm, portable, steps
from ridgeline.ops.mlp.calls import GateUpBackwardCall, GateUpCall, Matrix
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor
from ridgeline.runtime.dispatch import unchecked
from ridgeline.runtime.layouts import flat_rows, working_dtype

_RANK_MULTIPLE = 64  # keeps the rows of the copy aligned to whole cache lines
_COPYING_ROWS = 1024  # with fewer, copying the weights costs more than a pass over gate and up
_CHUNK_ROWS = 2**14


class LowRank(NamedTuple):
    """It adds `x @ A.T @ B.T`. A layer without an adapter has the rank 0."""

    A: Tensor
    B: Tensor


def _dense(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return NVFP4Tensor(*matrix[:3]).dequantize(dtype) if matrix.is_packed else matrix.weight


def _linear(x: Tensor, matrix: Matrix, adapter: LowRank, out: Tensor | None = None) -> Tensor:
    return library_gemm.linear(x, matrix, out).addmm_(x @ adapter.A.T, adapter.B.T)


class _GateUp:
    """From rows of the input to the intermediate activations, and on request gate and up."""

    def __init__(self, rows: int, matrices: Sequence[Matrix], adapters: Sequence[LowRank], activation: int) -> None:
        self._layers, self._activation = list(zip(matrices[:2], adapters[:2], strict=True)), activation
        self._widened: list[Any] = []
        if rows >= _COPYING_ROWS:
            first, second = (len(adapter.A) for adapter in adapters[:2])
            spare = -(first + second) % _RANK_MULTIPLE
            self._A = pad(torch.cat([adapters[0].A, adapters[1].A]), (0, 0, 0, spare))
            for (matrix, adapter), zeros in zip(self._layers, ((0, second + spare), (first, spare)), strict=True):
                weight = torch.cat([_dense(matrix, adapter.B.dtype), pad(adapter.B, zeros)], 1)
                self._widened += Matrix(weight, bias=matrix.bias)

    def __call__(self, x: Tensor, want_saved: bool) -> list[Tensor]:
        if self._widened:
            fields = [torch.cat([x, x @ self._A.T], 1), self._activation, *self._widened, want_saved]
            return steps.GATE_UP(GateUpCall._make(fields), unchecked)
        gate, up = (_linear(x, *layer) for layer in self._layers)
        hidden = portable.FUNCTIONS[calls.ACTIVATIONS[self._activation]](gate) * up
        return [hidden, gate, up] if want_saved else [hidden]


def _paired(factors: Sequence[Tensor]) -> list[LowRank]:
    return [LowRank(*factors[i : i + 2]) for i in range(0, len(factors), 2)]


class _AdaptedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrices: Sequence[Matrix], activation: int, saves: bool, *factors: Tensor
    ) -> Tensor:
        rows, adapters, saved = flat_rows(x), _paired(factors), []
        y = x.new_empty((*x.shape[:-1], len(matrices[2].weight)))
        with torch.autocast(x.device.type, enabled=False):
            gate_up = _GateUp(len(rows), matrices, adapters, activation)
            for part in chunks.split(len(rows), _CHUNK_ROWS):
                hidden, *kept = gate_up(rows[part], saves)
                _linear(hidden, matrices[2], adapters[2], flat_rows(y)[part])
                saved += kept
                del hidden
        # The matrices are saved as tensors, so that autograd notices a change in place.
        ctx.save_for_backward(x, *factors, *(part for matrix in matrices for part in matrix), *saved)
        ctx.activation = activation
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *rest = ctx.saved_tensors
        factors, size = [rest.pop(0) for _ in range(6)], len(Matrix._fields)
        matrices = [Matrix(*(rest.pop(0) for _ in range(size))) for _ in range(3)]
        with torch.autocast(x.device.type, enabled=False):
            dx, sums = _gradients(flat_rows(x), flat_rows(dy), matrices, _paired(factors), ctx.activation, rest)
        return dx.view(x.shape), None, None, None, *(total.to(x.dtype) for total in sums)


def _gradients(
    x: Tensor, dy: Tensor, matrices: list[Matrix], adapters: list[LowRank], activation: int, saved: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    dx, last = x.new_empty(x.shape), adapters[2]
    sums = [torch.zeros_like(factor, dtype=working_dtype(x)) for adapter in adapters for factor in adapter]
    recompute = None if saved else _GateUp(len(x), matrices, adapters, activation)
    spare = -len(last.A) % _RANK_MULTIPLE
    down = Matrix(torch.cat([_dense(matrices[2], x.dtype), pad(last.A, (0, 0, 0, spare))]))

    def add(index: int, inputs: Tensor, gradient: Tensor, narrow_gradient: Tensor) -> None:
        sums[2 * index] += narrow_gradient.T @ inputs
        sums[2 * index + 1] += gradient.T @ (inputs @ adapters[index].A.T)

    for part in chunks.split(len(x), _CHUNK_ROWS):
        gate, up = (saved.pop(0), saved.pop(0)) if recompute is None else recompute(x[part], True)[1:]
        narrow = dy[part] @ last.B
        fields = [torch.cat([dy[part], pad(narrow, (0, spare))], 1), activation, *down, gate, up, True]
        *first, hidden = steps.BACKWARD(GateUpBackwardCall._make(fields), unchecked)
        add(2, hidden, dy[part], narrow)
        del fields, gate, up, hidden
        for i, gradient in enumerate(first):
            narrow = gradient @ adapters[i].B
            library_gemm.pull_back(gradient, matrices[i], dx[part], add=i > 0).addmm_(narrow, adapters[i].A)
            add(i, x[part], gradient, narrow)
    return dx, sums


def mlp(x: Tensor, matrices: Sequence[Matrix], adapters: Sequence[LowRank], activation: int, recompute: bool) -> Tensor:
    factors = [factor for adapter in adapters for factor in adapter]
    is_training = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *factors))
    return _AdaptedMLP.apply(x, matrices, activation, is_training and not recompute, *factors)
