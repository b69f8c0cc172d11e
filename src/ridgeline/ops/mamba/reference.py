"""The definitions, for tests and the benchmark. They share no code with the implementations.

In float64 they are the truth. With the activations' `dtype` they are plain PyTorch, whose error the implementations
must stay within twice of: it rounds what has the input's shape to `dtype`, and keeps the scan's state in float32.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

_MOST_SINGLE_STEPS = 128


def _per_channel(matrix: Tensor, channels: int) -> Tensor:
    if matrix.dim() == 2:
        return matrix[..., None]
    return matrix[:, None] if matrix.dim() == 3 else matrix.repeat_interleave(channels // matrix.shape[1], 1)


def recur_by_steps(decays: Tensor, inputs: Tensor) -> Tensor:
    """h[t] = decays[t] * h[t - 1] + inputs[t], from h[0] = inputs[0]."""
    states: list[Tensor] = []
    for decay, value in zip(decays.unbind(-1), inputs.unbind(-1), strict=True):
        states.append(decay * states[-1] + value if states else value)
    return torch.stack(states, -1)


def recur_by_doubling(decays: Tensor, inputs: Tensor) -> Tensor:
    """The same in log2(length) rounds, each of which doubles the steps that every element has taken in."""
    reach = 1
    while reach < inputs.shape[-1]:
        inputs = inputs + decays * pad(inputs[..., :-reach], (reach, 0))
        decays = decays * pad(decays[..., :-reach], (reach, 0))
        reach *= 2
    return inputs


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    initial_state: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    wide, (batch, channels, length) = torch.promote_types(dtype, torch.float32), u.shape
    u, dt, A = u.to(dtype), delta.to(dtype), A.to(wide)
    if delta_bias is not None:
        dt = dt + delta_bias.to(dtype)[:, None]
    if delta_softplus:
        dt = softplus(dt, threshold=40)
    h = A.new_zeros(batch, *A.shape) if initial_state is None else initial_state.to(wide)
    B, C = (_per_channel(matrix.to(wide), channels) for matrix in (B, C))
    decays, inputs = torch.exp(dt.to(wide)[:, :, None] * A[..., None]), (dt.to(wide) * u.to(wide))[:, :, None] * B
    recur = recur_by_steps if length <= _MOST_SINGLE_STEPS else recur_by_doubling
    states = recur(pad(decays, (1, 0)), torch.cat([h[..., None], inputs], -1))
    y = (C * states[..., 1:]).sum(2).to(dtype)
    if D is not None:
        y = y + D.to(dtype)[:, None] * u
    return y if z is None else y * silu(z.to(dtype)), states[..., -1]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    wide, (batch, channels, length), taps = torch.promote_types(dtype, torch.float32), x.shape, weight.shape[1]
    state = x.new_zeros(batch, channels, taps - 1) if initial_state is None else initial_state
    extended = torch.cat([state.to(dtype), x.to(dtype)], -1)
    widened = extended.to(wide)
    y = torch.zeros_like(widened[..., :length]) if bias is None else bias.to(wide)[:, None]
    for tap in range(taps):
        y = y + weight[:, tap, None].to(wide) * widened[..., tap : tap + length]
    return silu(y.to(dtype)) if activation else y.to(dtype), extended[..., length:]


def mixer_step(
    x: Tensor,
    z: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    x_weight: Tensor,
    dt_weight: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    conv_state: Tensor,
    state: Tensor,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor, Tensor]:
    """One token between a mixer's large projections. The convolution's state has as many steps as it has taps."""
    window = torch.cat([conv_state[..., 1:], x[..., None]], 2)
    u = causal_conv1d(window[..., -1:], conv_weight, conv_bias, "silu", window[..., :-1], dtype)[0]
    low_rank, B, C = (x_weight.to(dtype) @ u).split([dt_weight.shape[1], A.shape[1], A.shape[1]], 1)
    y, state = selective_scan(u, dt_weight.to(dtype) @ low_rank, A, B, C, D, z[..., None], dt_bias, True, state, dtype)
    return y[..., 0], window.to(dtype), state
