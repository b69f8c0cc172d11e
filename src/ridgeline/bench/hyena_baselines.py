"""vortex on the Hyena cases' inputs, called as its model calls it. On a GPU its Triton kernels are on, but for
training, since they have no gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.bench import baselines
from ridgeline.nn import HyenaMixer

_FFT_TAPS = 128  # from here on vortex stores lag 0 first, and has a skip term


def _cascade(mixer: HyenaMixer, trains: bool = False) -> Any:
    from vortex.model.utils import dotdict

    on_gpu = mixer.short_weight.is_cuda and not trains
    sizes = {"hidden_size": mixer.channels, "num_filters": mixer.channels, "num_attention_heads": 1}
    kernels = {f"use_{name}_kernel": on_gpu for name in ("hcs", "hcm", "hcl")}
    config = dotdict(
        **sizes, **kernels, short_filter_length=3, state_size=16, interleave=True, column_split_hyena=False
    )
    taps = mixer.taps
    cascade = baselines.vortex().HyenaCascade(config, 0, mixer.groups, None if taps is None else taps.shape[1])
    weights = {"short_filter_weight": mixer.short_weight[:, None], "D": mixer.skip}
    if taps is not None:
        weights["h"] = (taps if taps.shape[1] >= _FFT_TAPS else taps.flip(1))[:, None]
    elif mixer.log_poles is not None:
        weights.update(residues=mixer.residues, log_poles=mixer.log_poles[..., None])
    for name, value in weights.items():
        setattr(cascade, name, None if value is None else torch.nn.Parameter(value.detach(), requires_grad=trains))
    return cascade


def block(mixer: HyenaMixer, z: Tensor) -> Callable[[], Tensor]:
    cascade = _cascade(mixer)
    return lambda: cascade(z)[0]


def _inner(cascade: Any, mixer: HyenaMixer, streams: Tensor, expanded_taps: Tensor | None) -> Tensor:
    dims, length = (mixer.channels, 1, mixer.channels, cascade.state_size, mixer.groups), streams.shape[2]
    if expanded_taps is None:
        h = cascade.compute_filter(length, streams.device)[0]
        weights = (cascade.log_poles, cascade.residues)
        return cascade.engine.parallel_iir(streams, h, cascade.D, length, *weights, cascade.t, dims, 0).mT
    taps = cascade.fir_inner_filter_length
    options = {"groups": mixer.groups, "gated_bias": True, "dim_last": False, "fir_length": taps, "gate": True}
    return cascade.engine.parallel_fir(torch.conv1d, streams, expanded_taps, cascade.D, length, dims, **options)[0]


def _expanded_taps(cascade: Any, mixer: HyenaMixer) -> Tensor | None:
    return None if mixer.taps is None else cascade.h.repeat_interleave(mixer.channels // mixer.groups, 0)


def inner_filter(mixer: HyenaMixer, x1: Tensor, x2: Tensor, v: Tensor) -> Callable[[], Tensor]:
    cascade = _cascade(mixer)
    return partial(_inner, cascade, mixer, torch.cat([x2, x1, v], dim=1), _expanded_taps(cascade, mixer))


def training(mixer: HyenaMixer, dy: Tensor, *inputs: Tensor) -> Callable[[], Any]:
    """Both passes of the block on its projection, or of the inner filter on x1, x2 and v."""
    cascade, is_block = _cascade(mixer, trains=True), len(inputs) == 1
    x = (inputs[0].detach() if is_block else torch.cat([inputs[1], inputs[0], inputs[2]], dim=1)).requires_grad_()

    @torch.enable_grad()
    def run() -> Any:
        y = cascade(x)[0] if is_block else _inner(cascade, mixer, x, _expanded_taps(cascade, mixer))
        return torch.autograd.grad(y, [x, *cascade.parameters()], dy, allow_unused=True)

    return run


def fft_conv(u: Tensor, h: Tensor, skip: Tensor, gate: Tensor) -> Callable[[], Tensor]:
    from vortex.model.engine import fftconv_func, hcl_fft_conv

    h, length = h.repeat_interleave(u.shape[1] // len(h), 0), u.shape[2]
    if u.is_cuda:
        return lambda: hcl_fft_conv(h[None], u, gate, skip, length, 2 * length)
    return lambda: fftconv_func(u, h, skip, None) * gate


def modal_filter(mixer: HyenaMixer, length: int) -> Callable[[], Tensor]:
    cascade = _cascade(mixer)
    return lambda: cascade.compute_filter(length, mixer.short_weight.device)[0][0]
