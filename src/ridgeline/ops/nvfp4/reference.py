"""The definitions, in float64. Nothing here is shared with the kernels or the PyTorch fallback."""

from __future__ import annotations

import torch
from torch import Tensor

MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def dequantize(codes: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Tensor:
    nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float64, device=codes.device)[nibbles % 8]
    values = torch.where(nibbles < 8, magnitudes, -magnitudes) * scales.double().repeat_interleave(16, -1)
    if global_scale is None:
        return values
    return values * global_scale.double().reshape(() if global_scale.numel() == 1 else (*codes.shape[:-1], 1))


def quantize(w: Tensor, global_scale: Tensor) -> Tensor:
    """Return the values that `w` is rounded to without a search. Quotients are float32, which decides the ties."""
    blocks = w.float().unflatten(-1, (-1, 16))
    unit = global_scale.reshape((1, 1) if global_scale.numel() == 1 else (*w.shape[:-1], 1, 1))
    scales = (blocks.abs().amax(-1, keepdim=True) / (6 * unit)).clamp(2**-9, 448).to(torch.float8_e4m3fn).float()
    sizes, rounded = (blocks / (scales * unit)).abs(), torch.zeros_like(blocks)
    for code in range(1, 8):
        middle = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        rounded = torch.where(sizes > middle if code % 2 else sizes >= middle, MAGNITUDES[code], rounded)
    return (rounded.copysign(blocks).double() * scales.double() * unit.double()).flatten(-2)


def linear(x: Tensor, w: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.float64) -> Tensor:
    """`w` is dequantised. Every operand is rounded to `dtype`."""
    return torch.nn.functional.linear(x.to(dtype), w.to(dtype), None if bias is None else bias.to(dtype))


def gemv(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor) -> Tensor:
    products = [
        dequantize(a[..., i], sfa[..., i]) @ dequantize(b[:1, :, i], sfb[:1, :, i]).T for i in range(a.shape[2])
    ]
    return torch.stack(products, -1)
