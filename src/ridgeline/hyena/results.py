"""The shapes, dtypes and layouts of the results, which every path shares."""

from __future__ import annotations

import torch
from torch import Tensor


def is_channel_last(x: Tensor) -> bool:
    _, channel_stride, time_stride = x.stride()
    return x.shape[1] > 1 and x.shape[2] > 1 and 0 < channel_stride < time_stride


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def like_sequence(x: Tensor) -> Tensor:
    """Return a dense tensor that is channel-last if `x` is."""
    batch, channels, length = x.shape
    if is_channel_last(x):
        return x.new_empty_strided((batch, channels, length), (channels * length, 1, channels))
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def inner_state(x: Tensor, sequences: int, channels: int, weights: Tensor, modal: bool) -> Tensor:
    if modal:
        return x.new_empty((sequences, channels, weights.shape[1]), dtype=working_dtype(x))
    return x.new_empty((sequences, channels, weights.shape[1] - 1))


def gated_filter(
    x1: Tensor,
    weights: Tensor,
    log_poles: Tensor | None,
    cu_seqlens: Tensor | None,
    want_state: bool,
) -> list[Tensor]:
    if not want_state:
        return [like_sequence(x1)]
    state = inner_state(x1, count_sequences(x1, cu_seqlens), x1.shape[1], weights, log_poles is not None)
    return [like_sequence(x1), state]


def block(
    z: Tensor,
    short_weight: Tensor,
    weights: Tensor,
    log_poles: Tensor | None,
    cu_seqlens: Tensor | None,
    want_state: bool,
) -> list[Tensor]:
    batch, length, columns = z.shape
    y = z.new_empty((batch, length, columns // 3))
    if not want_state:
        return [y]
    sequences = count_sequences(z, cu_seqlens)
    short_state = inner_state(z, sequences, columns, short_weight, modal=False)
    return [y, short_state, inner_state(z, sequences, columns // 3, weights, log_poles is not None)]
