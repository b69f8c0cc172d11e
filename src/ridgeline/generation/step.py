"""The parts of a decoding step. With few rows, norms and residuals are fused into GEMVs, and otherwise GEMMs run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.ops.attention import api as attention
from ridgeline.ops.attention.calls import DecodeCall
from ridgeline.ops.mlp import api as mlp
from ridgeline.ops.mlp.calls import ACTIVATIONS, UNGATED, GemvCall, GemvOnly, Matrix
from ridgeline.ops.mlp.portable import FUNCTIONS
from ridgeline.ops.norm.api import rms_norm

Layer = Matrix | Callable[[Tensor], Tensor]  # a module that has to be called gets `(rows, 1, width)`


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    eps_outside: bool = False

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return rms_norm(x, self.weight, self.eps, residual=residual, eps_outside=self.eps_outside)


def _gemv_call(
    x: Tensor, layers: Sequence[Layer], norm: Norm | None = None, residual: Tensor | None = None, act: int = UNGATED
) -> GemvCall | None:
    """Return None if no single kernel does it."""
    matrices: list[Any] = [layer.matrix if isinstance(layer, GemvOnly) else layer for layer in layers]
    if not all(isinstance(each, Matrix) for each in matrices):
        return None
    fields: list[Any] = [*(norm or (None, 0.0, False)), residual, act, *(part for each in matrices for part in each)]
    call = GemvCall(x, *fields)
    return call if mlp.has_gemv_kernel(call) else None


def _run(call: GemvCall | None) -> Tensor | None:
    return None if call is None else mlp.fused_gemv(call)


def _parts(y: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    return y.split([len((each.matrix if isinstance(each, GemvOnly) else each).weight) for each in layers], 1)


def project(x: Tensor, *layers: Layer) -> Sequence[Tensor]:
    """Return the result of each of up to three layers."""
    if (y := _run(_gemv_call(x, layers))) is not None:
        return _parts(y, layers)
    return [mlp.linear(x, layer) if isinstance(layer, Matrix) else layer(x[:, None])[:, 0] for layer in layers]


class ResidualStream:
    """`(rows, width)`. An addition that no GEMV has taken waits for the next norm."""

    def __init__(self, embeddings: Tensor, dtype: torch.dtype | None = None) -> None:
        self._x, self._dtype = embeddings.to(dtype), embeddings.dtype
        self._pending: Tensor | None = None

    def add(self, y: Tensor) -> None:
        self._x, self._pending = self.total(), y

    def total(self) -> Tensor:
        if self._pending is not None:
            self._x, self._pending = self._x + self._pending, None
        return self._x

    def add_within(self, plus: Callable[[Tensor], Tensor]) -> None:
        """`plus` returns the sum of what it is given and a result of its own."""
        self._x = plus(self._x)

    def normed(self, norm: Norm) -> Tensor:
        if self._pending is None:
            return norm(self._x.to(self._dtype))
        (y, self._x), self._pending = norm(self._pending, self._x), None
        return y

    def _normed_call(self, norm: Norm, layers: Sequence[Layer], act: int = UNGATED) -> GemvCall | None:
        can_fuse = self._pending is None and norm.weight.dtype == self._dtype
        return _gemv_call(self._x, layers, norm, act=act) if can_fuse else None

    def project(self, norm: Norm, *layers: Layer) -> Sequence[Tensor]:
        y = _run(self._normed_call(norm, layers))
        return project(self.normed(norm), *layers) if y is None else _parts(y, layers)

    def project_and_normed(self, norm: Norm, layer: Layer) -> Sequence[Tensor]:
        """Return the layer's result and its input, for a router and its experts."""
        call = self._normed_call(norm, [layer])
        if call is not None and mlp.has_gemv_kernel(call._replace(want_normed=True)):
            return mlp.fused_gemv_and_normed(call)
        x = self.normed(norm)
        return project(x, layer)[0], x

    def add_projection(self, x: Tensor, layer: Layer, post_norm: Norm | None = None) -> None:
        if post_norm is None and (total := _run(_gemv_call(x, [layer], residual=self._x))) is not None:
            self._x = total
        else:
            self._add_normed(project(x, layer)[0], post_norm)

    def _add_normed(self, y: Tensor, norm: Norm | None) -> None:
        self.add(y if norm is None else norm(y))

    def add_mlp(self, norm: Norm, layers: Sequence[Layer], activation: str, post_norm: Norm | None = None) -> None:
        """`layers` are gate, up and down, or the first two as one."""
        act, (*first, down) = ACTIVATIONS.index(activation), layers
        if len(first) == 1 and isinstance(first[0], Matrix):
            first = [*mlp.halves(first[0])]
        if (hidden := _run(self._normed_call(norm, first, act))) is None:
            hidden = _run(_gemv_call(x := self.normed(norm), first, act=act))
        if hidden is None:
            if len(matrices := [each for each in (*first, down) if isinstance(each, Matrix)]) == 3:
                return self._add_normed(mlp.run(x, matrices[0], matrices[1], matrices[2], act, False), post_norm)
            gate, up = project(x, *first) if len(first) == 2 else project(x, *first)[0].chunk(2, 1)
            hidden = FUNCTIONS[activation](gate) * up
        return self.add_projection(hidden, down, post_norm)


class KVCache:
    """One layer's keys and values, as `(rows, key heads, capacity, dim)`. Each row starts at 0, with no padding."""

    def __init__(self, shape: tuple[int, int, int, int], query_heads: int, like: Tensor) -> None:
        self.keys, self.values = like.new_empty(shape), like.new_empty(shape)
        self._counters = like.new_zeros(shape[0] * query_heads, dtype=torch.int32)

    def write(self, rows: Any, start: int, keys: Tensor, values: Tensor) -> None:
        """Store `(..., key heads, length, dim)` in the rows that an index selects."""
        for cache, new in ((self.keys, keys), (self.values, values)):
            cache[rows, :, start : start + new.shape[-2]] = new

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float, **options: Any) -> Tensor:
        """All are `(rows, heads * dim)`, as is the result. The options are those of `DecodeCall`."""
        q, k, v = (each.unflatten(1, (-1, self.keys.shape[3])) for each in (q, k, v))
        call = DecodeCall(q, k, v, self.keys, self.values, self._counters, positions, scale, **options)
        return attention.decode(call).flatten(1)


def destinations(sources: list[int], device: torch.device) -> list[Any]:
    """Return an index of the rows that go on from each prompt. It is a slice if they are adjacent."""
    found: list[list[int]] = [[] for _ in range(max(sources) + 1)]
    for row, source in enumerate(sources):
        found[source].append(row)
    return [
        slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else torch.tensor(rows, device=device)
        for rows in found
    ]
