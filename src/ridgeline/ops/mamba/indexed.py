"""The convolution of sequences that a `seq_idx` tells apart, as `causal-conv1d` and transformers give them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.ops.mamba import api
from ridgeline.ops.mamba import checks as mamba_checks
from ridgeline.ops.mamba.calls import ConvCall
from ridgeline.runtime import checks


def indexed_conv(
    x: Tensor, weight: Tensor, bias: Any, activation: str | None, seq_idx: Tensor | None, states: Any
) -> Tensor:
    """Pack the batch into one row. How many sequences it has stays on the GPU, so spare ones are left empty."""
    if seq_idx is None:
        return api.causal_conv1d(x, weight, bias, activation, initial_state=states)
    mamba_checks.conv_sequence(ConvCall(x, weight, bias, state=states))
    batch, _, length = x.shape
    checks.per_row_integers("seq_idx", seq_idx, x, length)
    if x.numel() == 0:
        return api.causal_conv1d(x, weight, bias, activation)
    history = 0 if states is None else states.shape[2]
    if states is not None:  # they belong to the row's first sequence
        x = torch.cat([states.mT.to(x.dtype), x.mT], 1).mT
        seq_idx = torch.cat([seq_idx[:, :1].expand(-1, history), seq_idx], 1)
    sequence = pad(seq_idx.diff() != 0, (1, 0), value=True).flatten().cumsum(0) - 1
    bounds = torch.searchsorted(sequence, torch.arange(len(sequence) + 1, device=x.device))
    y = api.causal_conv1d(x.mT.flatten(0, 1)[None].mT, weight, bias, activation, cu_seqlens=bounds)
    return y[0].mT.unflatten(0, (batch, -1)).masked_fill(seq_idx[..., None] < 0, 0)[:, history:].mT
