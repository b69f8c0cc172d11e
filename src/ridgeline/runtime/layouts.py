"""The layouts and dtypes that every family gives its results."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ridgeline.runtime.torch_private import unsafe_view

SEQUENCE_AXES = ("batch", "channels", "length")


def is_channel_last(x: Tensor) -> bool:
    return x.dim() == 3 and x.shape[1] > 1 and x.shape[2] > 1 and 0 < x.stride(1) < x.stride(2)


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def empty_sequence(x: Tensor) -> Tensor:
    """Return a dense tensor like `x` that is channel-last if `x` is."""
    if is_channel_last(x):
        return x.new_empty_strided(x.shape, (x.shape[1] * x.shape[2], 1, x.shape[1]))
    return x.new_empty(x.shape)


def as_rows(tensor: Tensor) -> Tensor:
    """View a tensor's leading axes as one."""
    return tensor.view(tensor.shape[:-1].numel(), tensor.shape[-1])


def flat_rows(tensor: Tensor) -> Tensor:
    """The same, by a copy if it must be."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])  # numel makes symbolic sizes constant


def with_leading_axes(rows: Tensor, x: Tensor) -> Tensor:
    """Give a new matrix the leading axes of `x`. Autograd would forbid changing a result in place if it were a view."""
    return unsafe_view(rows.contiguous(), (*x.shape[:-1], rows.shape[-1]))
