"""The definition. It shares only the three cores with the kernel and the PyTorch fallback, and MLX checks those."""

from __future__ import annotations

import torch
from torch import Tensor

from ridgeline.ops.hadamard.matrices import core


def _times_matrix(x: Tensor, inverse: bool) -> Tensor:
    """Transform the last axis."""
    size = x.shape[-1]
    order = next((order for order in (12, 20, 28) if size % order == 0), 1)
    y, half = x.unflatten(-1, (order, size // order)), 1
    while half < size // order:
        low, high = y.unflatten(-1, (-1, 2, half)).unbind(-2)
        y, half = torch.stack([low + high, low - high], -2).flatten(-3), 2 * half
    matrix = torch.tensor(core(order), dtype=x.dtype, device=x.device)
    return ((matrix.T if inverse else matrix) @ y if order > 1 else y).flatten(-2)


def hadamard(
    x: Tensor,
    scale: float | None = None,
    block_size: int | None = None,
    inverse: bool = False,
    signs: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """Butterflies in float32, or in float64 if that is `dtype`, and one rounding to `dtype`."""
    size, y = block_size or x.shape[-1], x.to(torch.promote_types(dtype, torch.float32))
    flips = 1 if signs is None else signs.to(y.dtype).repeat(x.shape[-1] // len(signs))
    y = _times_matrix((y if inverse else y * flips).unflatten(-1, (x.shape[-1] // size, size)), inverse).flatten(-2)
    return ((y * flips if inverse else y) * (size**-0.5 if scale is None else scale)).to(dtype)
