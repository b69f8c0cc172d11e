"""The kernel functions of vortex (`vtx`), with its signatures, shapes and tap orders. It need not be installed.

Unlike vortex's, these run on any device, have gradients, and take grouped filters without expansion.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ridgeline.ops.hyena import api
from ridgeline.ops.hyena import checks as hyena_checks
from ridgeline.ops.hyena.calls import FilterCall, ModalFilterCall
from ridgeline.ops.hyena.operations import FILTER, MODAL_FILTER
from ridgeline.runtime import checks
from ridgeline.runtime.dispatch import autocast
from ridgeline.runtime.layouts import SEQUENCE_AXES, working_dtype

__all__ = ["hcl_compute_filter", "hcl_fft_conv", "hcm_fft_conv", "hcs_conv", "hcs_depthwise_conv"]

_DIRECT_TAPS = 128  # Evo 2's medium filter, which is quicker without an FFT


def _taps(name: str, weight: Tensor, u: Tensor) -> Tensor:
    checks.require_tensor(name, weight)
    if weight.dim() != 3 or weight.shape[1] != 1:
        raise ValueError(f"{name} has shape {tuple(weight.shape)}, expected (channels, 1, K)")
    taps = weight.squeeze(1)
    hyena_checks.filter_rows(name, taps, u, u.shape[1], "K")
    return taps


def _checked(call: FilterCall) -> None:
    """The functions here check their arguments themselves, under vortex's names."""


def _signal(u: Tensor) -> Tensor:
    u = autocast(u)
    checks.leader("u", u, *SEQUENCE_AXES)
    return u


def hcs_depthwise_conv(u: Tensor, weight: Tensor) -> Tensor:
    """Filter `u` causally with `weight` (channels, 1, K), whose last tap is the current token."""
    u = _signal(u)
    return FILTER(FilterCall(u, None, None, _taps("weight", weight, u), reverse=True), _checked)[0]


def hcs_conv(
    x1: Tensor,
    x2: Tensor,
    v: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gated_bias: bool = False,
    padding_mask: Tensor | None = None,
) -> Tensor:
    """Return `x2 * (hcs_depthwise_conv(x1 * v, weight) + bias)`, with `bias * x1 * v` if `gated_bias`.

    As in vortex, `padding_mask` multiplies the output and leaves the input alone.
    """
    x1, x2, v = autocast(x1), autocast(x2), autocast(v)
    hyena_checks.streams(x1, x2, v)
    taps = _taps("weight", weight, x1)
    checks.optional("bias", bias, x1, (x1.shape[1],), "(channels,)")
    checks.padding_mask(padding_mask, x1, x1.shape[0], x1.shape[2])
    skip, offset = (bias, None) if gated_bias else (None, bias)
    (y,) = FILTER(FilterCall(x1, x2, v, taps, skip=skip, bias=offset, reverse=True), _checked)
    return y if padding_mask is None else y.mul_(padding_mask[:, None])


def hcm_fft_conv(
    u: Tensor,
    k: Tensor,
    D: Tensor,
    dropout_mask: Tensor | None,
    gelu: bool = False,
    k_rev: Tensor | None = None,
    bidirectional: bool = False,
    print_activations: bool = False,
    layer_idx: int | None = None,
    **kwargs: Any,
) -> Tensor:
    """Filter `u` causally with `k` (channels, 1, K), whose first tap is the current token, and add `D * u`.

    As in vortex, the options for dropout, GELU and two-sided filters raise `NotImplementedError`. The arguments after
    those serve only the logging of its `fftconv_func`, and change no result there or here.
    """
    given = {"dropout_mask": dropout_mask is not None, "gelu": gelu, "k_rev": k_rev is not None}
    for name, is_set in {**given, "bidirectional": bidirectional}.items():
        if is_set:
            raise NotImplementedError(f"hcm_fft_conv does not support {name}")
    u = _signal(u)
    taps = _taps("k", k, u)
    checks.optional("D", D, u, (u.shape[1],), "(channels,)")
    if taps.shape[1] > _DIRECT_TAPS:
        return api.fft_conv(u, taps, D)
    return FILTER(FilterCall(u, None, None, taps, skip=D), _checked)[0]


def hcl_fft_conv(h: Tensor, x1v: Tensor, x2: Tensor, D: Tensor, L: int, fft_size: int) -> Tensor:
    """Return `(causal convolution of x1v with h + D * x1v) * x2`, for `h` (1, channels, L).

    Ridgeline picks its own transform size, so `fft_size` only has to be one that does not wrap round.
    """
    checks.leader("x1v", x1v, *SEQUENCE_AXES)
    checks.require_tensor("h", h)
    if h.dim() != 3 or h.shape[0] != 1:
        raise ValueError(f"h has shape {tuple(h.shape)}, expected (1, channels, L)")
    if x1v.shape[2] != L:
        raise ValueError(f"L is {L}, expected the length of x1v, {x1v.shape[2]}")
    if fft_size < L + min(h.shape[2], L) - 1:
        raise ValueError(f"fft_size is {fft_size}, which would wrap round; expected 2 * L = {2 * L}")
    return api.fft_conv(x1v, h[0], D, gate=x2)


def hcl_compute_filter(residues: Tensor, log_poles: Tensor, t: Tensor) -> Tensor:
    """Return `sum_s residues[:, s] * exp(log_poles[:, s] * t)` as (channels, len(t)) in float32."""
    checks.leader("residues", residues, "channels", "modes")
    t = checks.require_tensor("t", t).to(working_dtype(residues))
    return MODAL_FILTER(ModalFilterCall(residues, log_poles, t.numel(), t), hyena_checks.modal_filter)[0]


_hcl_compute_filter = hcl_compute_filter  # vortex's own spelling
