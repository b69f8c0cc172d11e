"""When the PyTorch fallbacks may use PyTorch's depthwise convolution, which is faster than a loop over the taps."""

from __future__ import annotations

import torch
from torch import Tensor

_MOST_TERMS = 2**14


def suits_conv2d(extended: Tensor, weight: Tensor) -> bool:
    """cuDNN's gradients differ from run to run. A CPU's add term by term, which is too coarse over many."""
    is_long = extended.shape[0] * extended.shape[-1] > _MOST_TERMS
    return extended.is_cpu and not (is_long and weight.requires_grad and torch.is_grad_enabled())
