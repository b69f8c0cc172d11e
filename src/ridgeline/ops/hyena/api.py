"""The public Hyena functions. Sequences are (batch, channels, length), time-contiguous or channel-last."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ridgeline.ops.hyena import checks
from ridgeline.ops.hyena.calls import FftCall, FilterCall, ModalFilterCall
from ridgeline.ops.hyena.operations import FFT_CONV, FILTER, MODAL_FILTER
from ridgeline.runtime.checks import as_mask, integer, require_tensor
from ridgeline.runtime.dispatch import autocast


def _sequence(x1: Tensor, x2: Tensor, v: Tensor, *rest: Any) -> Any:
    call = FilterCall(autocast(x1), autocast(x2), autocast(v), *rest)
    results = FILTER(call, checks.filter_sequence)
    return tuple(results) if call.want_state else results[0]


def _step(x1: Tensor, x2: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return FILTER(FilterCall(autocast(x1), autocast(x2), autocast(v), *rest), checks.filter_step, ("state",))[0]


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
        x1: The gate before the filter, `(batch, channels, length)`.
        x2: The gate after it, of the same shape and dtype.
        v: The values, of the same shape and dtype.
        taps: `(groups, K)`, lag 0 first. Channel `c` uses row `c // (channels / groups)`.
        skip: `(channels,)`.
        initial_state: `(sequences, channels, K - 1)`, the values of `u` before the first step, oldest first.
        return_final_state: Return `(y, state)`. The state has the activations' dtype.
        cu_seqlens: `(sequences + 1,)` integer boundaries of sequences packed into a batch of 1.
        padding_mask: `(batch, length)`. Where it is zero, `u` and `y` are zero.

    Returns:
        `y`, channel-last if `x1` is, or `(y, state)`.
    """
    return _sequence(
        x1, x2, v, taps, None, skip, initial_state, bool(return_final_state), cu_seqlens, as_mask(padding_mask)
    )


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
    """Apply a gated causal filter that is a sum of decaying exponentials, and is never truncated.

    This is `hyena_fir` with the filter `h[t] = sum_s residues[s] * exp(log_poles[s] * t)`. The arguments that are not
    listed here mean what they do there.

    Args:
        residues: `(groups, modes)`, real.
        log_poles: `(groups, modes)`, real. They are at most 0 for a stable filter, and minus infinity is a mode that
            forgets at once.
        initial_state: `(sequences, channels, modes)`, where `s[t] = exp(log_poles) * s[t - 1] + u[t]`.
        return_final_state: Return `(y, state)`. The state is float32.
    """
    weights = (residues, require_tensor("log_poles", log_poles), skip)
    return _sequence(x1, x2, v, *weights, initial_state, bool(return_final_state), cu_seqlens, as_mask(padding_mask))


def hyena_fir_step(
    x1: Tensor, x2: Tensor, v: Tensor, taps: Tensor, skip: Tensor | None = None, *, state: Tensor
) -> Tensor:
    """Run `hyena_fir` on one (batch, channels) token, updating the (batch, channels, K - 1) `state` in place."""
    return _step(x1, x2, v, taps, None, skip, state, True)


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
    return _step(x1, x2, v, residues, require_tensor("log_poles", log_poles), skip, state, True)


def modal_filter(residues: Tensor, log_poles: Tensor, length: int) -> Tensor:
    """Return `h[t] = sum_s residues[s] * exp(log_poles[s] * t)` as `(groups, length)` in float32.

    Args:
        residues: `(groups, modes)`.
        log_poles: `(groups, modes)`.
        length: The number of steps, from `t = 0`.
    """
    return MODAL_FILTER(ModalFilterCall(residues, log_poles, integer("length", length, least=0)), checks.modal_filter)[
        0
    ]


def fft_conv(u: Tensor, h: Tensor, skip: Tensor | None = None, *, gate: Tensor | None = None) -> Tensor:
    """Return `(causal convolution of u with h + skip * u) * gate`, through fp32 FFTs.

    A filter of up to 257 taps, or 129 in float32, takes the faster kernels of `hyena_fir` instead. For bfloat16 input
    those round the taps to bfloat16.

    Args:
        u: `(batch, channels, length)`.
        h: `(groups, K)` of any length, lag 0 first.
        skip: `(channels,)`.
        gate: Of the shape and dtype of `u`.
    """
    return FFT_CONV(FftCall(autocast(u), h, skip, autocast(gate)), checks.fft_conv)[0]
