"""The definition. Nothing here is shared with the kernels or the PyTorch fallback."""

from __future__ import annotations

import torch
from torch import Tensor

from ridgeline.ops.mlp.reference import ACTIVATIONS


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    activation: str,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """The matrices are dequantised. Every operand is rounded to `dtype`."""
    x = x.to(dtype)
    y = x.new_zeros((len(x), down.shape[1]))
    for expert in range(len(up)):
        tokens, slots = torch.where(indices == expert)
        values = x[tokens] @ up[expert].to(dtype).T
        if gate is None:
            values = ACTIVATIONS[activation](values)
        else:
            values = ACTIVATIONS[activation](x[tokens] @ gate[expert].to(dtype).T) * values
        y = y.index_add(0, tokens, values @ down[expert].to(dtype).T * weights[tokens, slots, None].to(dtype))
    return y
