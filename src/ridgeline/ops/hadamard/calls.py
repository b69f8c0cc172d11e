"""The arguments of the transform, and the layout of its result."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

_HEADROOM = 8  # a sum over part of a 32-wide factor can be sqrt(32) times the largest result


class HadamardCall(NamedTuple):
    x: Tensor
    signs: Tensor | None
    scale: float | None
    block_size: int | None
    inverse: bool

    def for_backward(self, _results: Any) -> Any:
        return self._replace(x=None)  # type: ignore[arg-type]


def results(call: HadamardCall) -> dict[str, Tensor]:
    return {"y": call.x.new_empty(call.x.shape)}


def size_of(call: HadamardCall) -> int:
    return call.x.shape[-1] if call.block_size is None else call.block_size


def split_scale(scale: float | None, size: int, dtype: torch.dtype) -> tuple[float, float]:
    """Return a power of two for the input, so small that no sum overflows unless a result does, and the rest."""
    scale = size**-0.5 if scale is None else scale
    if dtype is torch.float16:  # whose sums float32 always holds
        return 1.0, scale
    first = 2.0 ** math.floor(math.log2(min(max(abs(scale) / _HEADROOM, 1 / size), 1)))
    return first, scale / first
