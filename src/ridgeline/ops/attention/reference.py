"""The definitions, for tests and the benchmark. In the activations' dtype they have the error of plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def rotary(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    x, pairs = x.to(dtype), cos.shape[-1]
    cos, sin = torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)
    return x * cos[..., None, :] + x.roll(pairs, -1) * sin[..., None, :]


def attention(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float = 0.0, dtype: torch.dtype = torch.float64
) -> Tensor:
    """One token's `(query heads, dim)` on the `(key heads, length, dim)` that it sees."""
    keys, values = (x.to(dtype).repeat_interleave(len(q) // len(x), 0) for x in (keys, values))
    scores = torch.einsum("hd,hld->hl", q.to(dtype), keys) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return torch.einsum("hl,hld->hd", scores.softmax(1), values)
