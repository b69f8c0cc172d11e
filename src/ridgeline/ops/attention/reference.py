"""The definition, for tests and the benchmark. In the activations' dtype it has the error of plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def rotary(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    x, pairs = x.to(dtype), cos.shape[-1]
    cos, sin = torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)
    return x * cos[..., None, :] + x.roll(pairs, -1) * sin[..., None, :]
