"""The public Hyena functions. Sequences are (batch, channels, length), time-contiguous or channel-last."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ridgeline.hyena import checks as hyena_checks
from ridgeline.hyena.operations import FFT_CONV, GATED_FILTER, MODAL_FILTER
from ridgeline.runtime import checks
from ridgeline.runtime.dispatch import autocast


def _filter(
    x1: Tensor,
    x2: Tensor,
    v: Tensor,
    weights: Tensor,
    log_poles: Tensor | None,
    skip: Tensor | None,
    state: Tensor | None,
    want_state: bool,
    cu_seqlens: Tensor | None,
    mask: Tensor | None,
) -> Any:
    x1, x2, v = hyena_checks.streams(x1, x2, v, "batch", "channels", "length")
    batch, channels, length = x1.shape
    sequences = checks.sequences(cu_seqlens, x1, batch, length)
    hyena_checks.inner_filter(x1, sequences, channels, weights, log_poles, skip, state, "initial_state")
    mask = checks.padding_mask(mask, x1, batch, length)
    found = GATED_FILTER(x1, x2, v, weights, log_poles, skip, None, state, mask, cu_seqlens, bool(want_state), False)
    return (found[0], found[1]) if want_state else found[0]


def _step(
    x1: Tensor, x2: Tensor, v: Tensor, weights: Tensor, log_poles: Tensor | None, skip: Tensor | None, state: Tensor
) -> Tensor:
    x1, x2, v = hyena_checks.streams(x1, x2, v, "batch", "channels")
    hyena_checks.inner_filter(x1, x1.shape[0], x1.shape[1], weights, log_poles, skip, state, "state")
    hyena_checks.step_state("state", state, x1, log_poles is not None)
    x1, x2, v = x1.unsqueeze(2), x2.unsqueeze(2), v.unsqueeze(2)
    y = GATED_FILTER.update([state], x1, x2, v, weights, log_poles, skip, None, state, None, None, True, False)
    return y.squeeze(2)


def hyena_fir(
    x1: Tensor,
    x2: Tensor,
    v: Tensor,
    taps: Tensor,
    skip: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    padding_mask: Tensor | None = None,
) -> Any:
    """Apply a gated causal filter of finite length.

    With `u = x1 * v`, `y[t] = x2[t] * (sum_j taps[j] * u[t - j] + skip * u[t])`.

    Args:
        x1, x2, v: (batch, channels, length), of one dtype.
        taps: (groups, K), lag 0 first. Channel `c` uses row `c // (channels / groups)`.
        skip: (channels,).
        initial_state: (sequences, channels, K - 1), the values of `u` before the first step, oldest first.
        return_final_state: Return `(y, state)`. The state has the activations' dtype.
        cu_seqlens: (sequences + 1,) integer boundaries of sequences packed into a batch of 1.
        padding_mask: (batch, length). Where it is zero, `u` and `y` are zero.

    Returns:
        `y`, channel-last if `x1` is, or `(y, state)`.
    """
    return _filter(x1, x2, v, taps, None, skip, initial_state, return_final_state, cu_seqlens, padding_mask)


def hyena_modal(
    x1: Tensor,
    x2: Tensor,
    v: Tensor,
    residues: Tensor,
    log_poles: Tensor,
    skip: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    padding_mask: Tensor | None = None,
) -> Any:
    """Like `hyena_fir`, with the never truncated filter `h[t] = sum_s residues[s] * exp(log_poles[s] * t)`.

    Args:
        residues, log_poles: (groups, modes), real. Log-poles are at most 0 for a stable filter.
        initial_state: (sequences, channels, modes), where `s[t] = exp(log_poles) * s[t - 1] + u[t]`.
        return_final_state: Return `(y, state)`. The state is float32.
    """
    checks.require_tensor("log_poles", log_poles)
    return _filter(x1, x2, v, residues, log_poles, skip, initial_state, return_final_state, cu_seqlens, padding_mask)


def hyena_fir_step(
    x1: Tensor, x2: Tensor, v: Tensor, taps: Tensor, skip: Tensor | None = None, *, state: Tensor
) -> Tensor:
    """Run `hyena_fir` on one (batch, channels) token, updating the (batch, channels, K - 1) `state` in place."""
    return _step(x1, x2, v, taps, None, skip, state)


def hyena_modal_step(
    x1: Tensor,
    x2: Tensor,
    v: Tensor,
    residues: Tensor,
    log_poles: Tensor,
    skip: Tensor | None = None,
    *,
    state: Tensor,
) -> Tensor:
    """Run `hyena_modal` on one (batch, channels) token, updating the (batch, channels, modes) `state` in place."""
    checks.require_tensor("log_poles", log_poles)
    return _step(x1, x2, v, residues, log_poles, skip, state)


def modal_filter(residues: Tensor, log_poles: Tensor, length: int) -> Tensor:
    """Return `h[t] = sum_s residues[s] * exp(log_poles[s] * t)` as (groups, length) in float32.

    Args:
        residues, log_poles: (groups, modes).
    """
    hyena_checks.modes(residues, log_poles)
    length = checks.integer("length", length, least=0)
    return MODAL_FILTER(residues, log_poles, None, length)[0]


def fft_conv(u: Tensor, h: Tensor, skip: Tensor | None = None, *, gate: Tensor | None = None) -> Tensor:
    """Return `(causal convolution of u with h + skip * u) * gate`, through fp32 FFTs.

    Args:
        u, gate: (batch, channels, length), of one dtype.
        h: (groups, K) of any length, lag 0 first.
        skip: (channels,).
    """
    u = autocast(u)
    checks.leader("u", u, "batch", "channels", "length")
    hyena_checks.filter_rows("h", h, u, u.shape[1], "K")
    checks.optional("skip", skip, u, (u.shape[1],), "(channels,)")
    if gate is not None:
        gate = autocast(gate)
        checks.alike("gate", gate, u)
    return FFT_CONV(u, h, skip, gate)[0]
