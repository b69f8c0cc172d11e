"""The operations' arguments, and the layouts of their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class RotaryCall(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    inverse: bool
    trains_tables: bool  # only their gradients need `x`

    def for_backward(self, _results: Sequence[Tensor]) -> Any:
        return self if self.trains_tables else self._replace(x=None)  # type: ignore[arg-type]


def results(call: RotaryCall) -> dict[str, Tensor]:
    return {"y": call.x.new_empty(call.x.shape)}


class DecodeCall(NamedTuple):
    """One new token a row attends to a cache, which receives its key and value."""

    q: Tensor  # (rows, query heads, dim)
    k: Tensor  # (rows, key heads, dim), like v
    v: Tensor
    keys: Tensor  # (rows, key heads, capacity, dim), like values
    values: Tensor
    counters: Tensor  # (rows * query heads,) int32 zeros, which the kernel leaves as zeros
    positions: Tensor  # (rows,) int64, below the capacity: the number of tokens before the new one
    scale: float
    cos: Tensor | None = None  # (capacity, pairs), like sin. Values from 2 * pairs on are not turned.
    sin: Tensor | None = None
    window: int = 0  # the most keys that are seen, the new one included, or 0 for all
    softcap: float = 0.0  # scores become softcap * tanh(score / softcap), unless it is 0
    q_norm: Tensor | None = None  # (dim,): the weights of RMSNorms that come before the rotation
    k_norm: Tensor | None = None
    eps: float = 0.0


def decode_results(call: DecodeCall) -> dict[str, Tensor]:
    return {name: x.new_empty(x.shape) for name, x in (("y", call.q), ("keys", call.keys), ("values", call.values))}
