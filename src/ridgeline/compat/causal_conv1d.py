"""The functions of `causal-conv1d`, with its arguments. It need not be installed.

Unlike its own, these run on any device, and take any width and every option in either layout.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ridgeline.compat._rows import on_rows
from ridgeline.ops.mamba import api
from ridgeline.ops.mamba import checks as mamba_checks
from ridgeline.ops.mamba.calls import ConvCall
from ridgeline.ops.mamba.indexed import indexed_conv
from ridgeline.runtime import checks

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """`ridgeline.causal_conv1d`.

    Args:
        seq_idx: (batch, length), each token's sequence within its row. A negative one marks padding, whose output is 0.
        final_states_out: (batch, dim, K - 1), which receives the final states if they are asked for.
    """
    if seq_idx is not None:
        if return_final_states:
            raise ValueError("seq_idx gives no final states; use ridgeline.causal_conv1d with cu_seqlens")
        return indexed_conv(x, weight, bias, activation, seq_idx, initial_states)
    if not return_final_states or final_states_out is None:
        return api.causal_conv1d(
            x, weight, bias, activation, initial_state=initial_states, return_final_state=return_final_states
        )
    mamba_checks.conv_sequence(ConvCall(x, weight, bias, state=initial_states))
    expected = (*x.shape[:2], weight.shape[1] - 1)
    checks.optional("final_states_out", final_states_out, x, expected, "(batch, dim, K - 1)")
    # They may be the very tensor that is about to be overwritten, and the backward pass needs them.
    state = None if initial_states is None else initial_states.clone()
    y, final = api.causal_conv1d(x, weight, bias, activation, initial_state=state, return_final_state=True)
    return y, final_states_out.copy_(final)


def _update(x: Tensor, state: Tensor, weight: Tensor, bias: Any, activation: str | None, positions: Any) -> Tensor:
    if positions is None and x.shape[2] == 1:
        return api.causal_conv1d_step(x[..., 0], weight, bias, activation, state=state)[..., None]
    mamba_checks.conv_step(ConvCall(x.new_empty(x.shape[:2]), weight, bias, state=state))
    steps, history = state.shape[2], weight.shape[1] - 1

    def oldest_first(tokens_later: int) -> Tensor:
        """Return the places in the ring of its steps."""
        places = (positions[:, None].long() + tokens_later + torch.arange(steps, device=x.device)) % max(steps, 1)
        return places[:, None].expand_as(state)

    past = state.clone() if positions is None else state.gather(2, oldest_first(0))
    y = api.causal_conv1d(x, weight, bias, activation, initial_state=past[..., steps - history :])
    newest = torch.cat([past, x.to(state.dtype)], 2)[..., x.shape[2] :]
    if positions is None:
        state.copy_(newest)
    else:
        state.scatter_(2, oldest_first(x.shape[2]), newest)
    return y


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolve new tokens, updating `conv_state` in place.

    Args:
        x: (batch, dim) or (batch, dim, length).
        conv_state: (rows, dim, K - 1 or more).
        cache_seqlens: (batch,), the tokens seen so far. With it, `conv_state` is a ring buffer.
        conv_state_indices: (batch,), each sequence's row of `conv_state`. A negative one marks padding.
    """
    tokens = x[..., None] if checks.require_tensor("x", x).dim() == 2 else x
    checks.leader("x", tokens, "batch", "dim", "length")
    if cache_seqlens is not None:
        checks.per_row_integers("cache_seqlens", cache_seqlens, x)

    def step(rows: Tensor) -> Tensor:
        return _update(tokens, rows, weight, bias, activation, cache_seqlens)

    y = on_rows(step, checks.writable("conv_state", conv_state), "conv_state_indices", conv_state_indices, x)
    return y[..., 0] if x.dim() == 2 else y
