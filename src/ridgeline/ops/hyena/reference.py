"""The definitions, in float64, for tests and the benchmark. They share no code with the implementations.

`dtype` is what every elementwise result is rounded to. With the activations' dtype, that gives the error of
plain PyTorch, which the implementations must stay within twice of.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

_DIRECT_TAPS = 32  # beyond these, a float64 FFT is far faster, above all through autograd


def _per_channel(rows: Tensor, channels: int) -> Tensor:
    return rows.double().repeat_interleave(channels // rows.shape[0], dim=0)


def convolve(u: Tensor, h: Tensor) -> Tensor:
    """y[t] = sum_j h[j] * u[t - j]."""
    length = u.shape[-1]
    u, h = u.double(), _per_channel(h, u.shape[1])[:, :length]
    if h.shape[1] > _DIRECT_TAPS:
        return torch.fft.irfft(torch.fft.rfft(u, 2 * length) * torch.fft.rfft(h, 2 * length))[..., :length]
    y = torch.zeros_like(u)
    for lag in range(h.shape[1]):
        y += h[:, lag, None] * pad(u[..., : length - lag], (lag, 0))
    return y


def _finish(sums: Tensor, u: Tensor, skip: Tensor | None, gate: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = sums.to(dtype)
    if skip is not None:
        y = y + skip.to(dtype)[:, None] * u.to(dtype)
    return y if gate is None else y * gate.to(dtype)


def modal_filter(residues: Tensor, log_poles: Tensor, length: int) -> Tensor:
    time = torch.arange(length, dtype=torch.float64, device=residues.device)
    return (residues.double()[..., None] * (log_poles.double()[..., None] * time).exp()).sum(1)


def fft_conv(
    u: Tensor, h: Tensor, skip: Tensor | None = None, gate: Tensor | None = None, dtype: torch.dtype = torch.float64
) -> Tensor:
    return _finish(convolve(u, h), u, skip, gate, dtype)


def hyena_fir(
    x1: Tensor,
    x2: Tensor,
    v: Tensor,
    taps: Tensor,
    skip: Tensor | None = None,
    state: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    u = x1.to(dtype) * v.to(dtype)
    history = taps.shape[1] - 1
    extended = pad(u, (history, 0)) if state is None else torch.cat([state.to(dtype), u], dim=-1)
    sums = convolve(extended, taps.to(dtype))[..., history:]
    return _finish(sums, u, skip, x2, dtype), extended[..., u.shape[-1] :]


def hyena_modal(
    x1: Tensor,
    x2: Tensor,
    v: Tensor,
    residues: Tensor,
    log_poles: Tensor,
    skip: Tensor | None = None,
    state: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    u = x1.to(dtype) * v.to(dtype)
    _, channels, length = u.shape
    time = torch.arange(length + 1, dtype=torch.float64, device=u.device)
    powers = (_per_channel(log_poles, channels)[..., None] * time).exp()  # (channels, modes, length + 1)
    sums = convolve(u, modal_filter(residues, log_poles, length))
    final = torch.einsum("bct,cst->bcs", u.double(), powers[..., :length].flip(-1))
    if state is not None:
        sums = sums + torch.einsum("bcs,cst->bct", state.double() * _per_channel(residues, channels), powers[..., 1:])
        final = final + state.double() * powers[..., length]
    return _finish(sums, u, skip, x2, dtype), final


def block(
    z: Tensor,
    short_weight: Tensor,
    short_bias: Tensor | None,
    weights: Tensor,
    log_poles: Tensor | None,
    skip: Tensor | None,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """The Hyena block on an interleaved (batch, length, 3 * channels) projection."""
    streams = convolve(z.transpose(1, 2), short_weight.flip(-1)).to(dtype)
    if short_bias is not None:
        streams = streams + short_bias.to(dtype)[:, None]
    x2, x1, v = streams[:, 0::3], streams[:, 1::3], streams[:, 2::3]
    if log_poles is None:
        return hyena_fir(x1, x2, v, weights, skip, dtype=dtype)[0].transpose(1, 2)
    return hyena_modal(x1, x2, v, weights, log_poles, skip, dtype=dtype)[0].transpose(1, 2)
