"""The public Mamba functions. Sequences are (batch, channels, length), time-contiguous or channel-last."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ridgeline.ops.mamba import checks, operations
from ridgeline.ops.mamba.calls import ConvCall, ScanCall
from ridgeline.runtime.dispatch import autocast


def scan_call(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any, z: Any, *rest: Any) -> ScanCall:
    return ScanCall(autocast(u), autocast(delta), A, B, C, D, autocast(z), *rest)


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
    *,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Run Mamba's selective scan. Its gradients, through both states too, are the same on every run.

    With `dt = delta + delta_bias`, each step is `h = exp(dt * A) * h + dt * B * u` and
    `y = (C . h + D * u) * silu(z)`.

    Args:
        u: The input, `(batch, channels, length)`.
        delta: The step sizes, of the shape and dtype of `u`.
        A: `(channels, N)`, real.
        B: `(batch, N, length)`, `(batch, groups, N, length)`, or `(channels, N)` if it is constant in time.
        C: Any of the shapes that `B` may have.
        D: `(channels,)`.
        z: The gate, of the shape and dtype of `u`. Without it the output is not gated.
        delta_bias: `(channels,)`.
        delta_softplus: Pass `dt` through softplus.
        initial_state: `(sequences, channels, N)`.
        return_final_state: Return `(y, state)`. The state is float32.
        cu_seqlens: `(sequences + 1,)` integer boundaries of sequences packed into a batch of 1.

    Returns:
        `y`, channel-last if `u` is, or `(y, state)`.
    """
    options = (bool(delta_softplus), initial_state, bool(return_final_state), cu_seqlens)
    results = operations.SCAN(scan_call(u, delta, A, B, C, D, z, delta_bias, *options), checks.scan_sequence)
    return tuple(results) if return_final_state else results[0]


def selective_scan_step(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    *,
    state: Tensor,
) -> Tensor:
    """Run `selective_scan` on one `(batch, channels)` token.

    Args:
        B: `(batch, N)` or `(batch, groups, N)`. For a constant one, pass `B.expand(batch, channels, N)`.
        C: Likewise.
        state: `(batch, channels, N)` in float32. It is updated in place.
    """
    call = scan_call(u, delta, A, B, C, D, z, delta_bias, bool(delta_softplus), state, True)
    return operations.scan_step(call, checks.scan_step)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Apply a causal depthwise convolution: `y[t] = activation(bias + sum_j weight[j] * x[t - (K - 1) + j])`.

    Args:
        x: (batch, channels, length).
        weight: (channels, K) in `torch.nn.Conv1d` order: the last tap is the current token.
        bias: (channels,).
        activation: None, or "silu" (also called "swish").
        initial_state: (sequences, channels, K - 1), the inputs before the first step, oldest first.
        return_final_state: Return `(y, state)`. The state has the dtype of `x`.
        cu_seqlens: (sequences + 1,) integer boundaries of sequences packed into a batch of 1.

    Returns:
        `y`, channel-last if `x` is, or `(y, state)`.
    """
    options = (checks.is_silu(activation), initial_state, bool(return_final_state), cu_seqlens)
    results = operations.CONV(ConvCall(autocast(x), weight, bias, *options), checks.conv_sequence)
    return tuple(results) if return_final_state else results[0]


def causal_conv1d_step(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, *, state: Tensor
) -> Tensor:
    """Run `causal_conv1d` on one (batch, channels) token, shifting it into `state` in place.

    Args:
        state: (batch, channels, K - 1), or longer: only the newest K - 1 steps count.
    """
    call = ConvCall(autocast(x), weight, bias, checks.is_silu(activation), state, True)
    return operations.conv_step(call, checks.conv_step)
