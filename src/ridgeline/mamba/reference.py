"""The definitions, for tests and the benchmark. They share no code with the implementations.

In float64 they are the truth. With the activations' `dtype` they are plain PyTorch, whose error the implementations
must stay within twice of: it rounds what has the input's shape to `dtype`, and keeps the scan's state in float32.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def _per_channel(matrix: Tensor, channels: int, length: int) -> list[Tensor]:
    if matrix.dim() == 2:
        return [matrix] * length
    matrix = matrix[:, None] if matrix.dim() == 3 else matrix
    groups = matrix.shape[1]
    return [step if groups == 1 else step.repeat_interleave(channels // groups, 1) for step in matrix.unbind(-1)]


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
    Bs, Cs = (_per_channel(matrix.to(wide), channels, length) for matrix in (B, C))
    ys = [h[..., :0]]
    for u_t, dt_t, B_t, C_t in zip(u.to(wide).unbind(-1), dt.to(wide).unbind(-1), Bs, Cs, strict=True):
        h = torch.exp(dt_t[..., None] * A) * h + (dt_t * u_t)[..., None] * B_t
        ys.append((C_t * h).sum(-1, keepdim=True))
    y = torch.cat(ys, -1).to(dtype)
    if D is not None:
        y = y + D.to(dtype)[:, None] * u
    return y if z is None else y * silu(z.to(dtype)), h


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
