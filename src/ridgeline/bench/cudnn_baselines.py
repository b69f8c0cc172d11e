"""NVIDIA's own causal convolutions, from the `libcudnn_ext.so.9` of cuDNN 9.29 that RIDGELINE_BENCH_CUDNN names.

PyTorch pins an older cuDNN and binds none of them, so they are called through their C API. Each gets its operands in
the layout and dtype that it wants, which is not timed.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.bench.case import Baselines
from ridgeline.nn import HyenaMixer
from ridgeline.runtime.layouts import is_channel_last

NAME = "cuDNN"
_VARIABLE = "RIDGELINE_BENCH_CUDNN"
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}  # cudnnDataType_t
_MOST_DIRECT_TAPS = 8  # at 128 its FFT is the faster
Run = Callable[[], Any]

_library = cache(ctypes.CDLL)


def offered(x: Tensor, prepare: Callable[..., Run], *arguments: Any) -> Baselines:
    return {NAME: partial(prepare, *arguments)} if x.is_cuda and os.environ.get(_VARIABLE) else {}


def _call(name: str, tensors: Sequence[Tensor], *numbers: int) -> None:
    addresses = [torch.cuda.current_stream().cuda_stream, *(each.data_ptr() for each in tensors)]
    if status := getattr(_library(os.environ[_VARIABLE]), name)(*map(ctypes.c_void_p, addresses), *numbers):
        raise RuntimeError(f"{name} failed with status {status}")


def _zeros_like(*weights: Tensor) -> list[Tensor]:
    """The weights' gradients are added up by atomics, in one buffer here so that one launch clears them."""
    return list(
        weights[0].new_zeros(sum(map(torch.numel, weights)), dtype=torch.float32).split([w.numel() for w in weights])
    )


def conv(x: Tensor, weight: Tensor, bias: Tensor, silu: bool, dy: Tensor | None = None) -> Run:
    """`weight` is (channels, taps), with the current token last."""
    name, sizes = "cudnnCausalConv1d", (*x.shape, weight.shape[1], _TYPES[x.dtype])
    if is_channel_last(x):
        name, weight = f"{name}Nwh", weight.T.contiguous()

    def forward() -> Tensor:
        _call(f"{name}Forward", [x, weight, bias, y := torch.empty_like(x)], *sizes, silu)
        return y

    def backward(dy: Tensor) -> list[Tensor]:
        gradients = [torch.empty_like(x), *_zeros_like(weight, bias)]
        _call(f"{name}Backward", [x, weight, bias, dy, *gradients], *sizes, _TYPES[torch.float32], silu)
        return gradients

    return forward if dy is None else partial(backward, dy)


def _of_each_channel(taps: Tensor, like: Tensor, channels: int) -> Tensor:
    return taps.repeat_interleave(channels // len(taps), 0).to(like.dtype)


def fft_conv(u: Tensor, h: Tensor) -> Run:
    h = _of_each_channel(h, u, u.shape[1])
    if h.shape[1] <= _MOST_DIRECT_TAPS:
        return conv(u, h.flip(1), h.new_zeros(len(h)), silu=False)

    def run() -> Tensor:
        _call("cudnnFFTCausalConv1dForward", [u, h, y := torch.empty_like(u)], *u.shape, h.shape[1], _TYPES[u.dtype])
        return y

    return run


def block(mixer: HyenaMixer, z: Tensor, dy: Tensor | None = None) -> Run:
    """The block with a finite filter, forward or both passes. Its sequences are time-contiguous."""
    taps: Any = mixer.taps
    x, h = z.mT.contiguous(), _of_each_channel(taps, z, mixer.channels).flip(1)
    weights = [mixer.short_weight, h, h.new_zeros(len(h)) if mixer.skip is None else mixer.skip]
    shape = (len(z), mixer.channels, z.shape[1])
    sizes = (*shape, mixer.short_weight.shape[1], h.shape[1], _TYPES[z.dtype])

    def forward() -> list[Tensor]:
        results = [x.new_empty(shape), x.new_empty(shape)]  # before and after the gate
        _call("cudnnB2BCausalConv1dForward", [x, *weights, *results], *sizes)
        return results

    def both_passes(dy: Tensor) -> list[Tensor]:
        gradients = [torch.empty_like(x), *_zeros_like(*weights)]
        _call(
            "cudnnB2BCausalConv1dBackward", [x, *weights, forward()[0], dy, *gradients], *sizes, _TYPES[torch.float32]
        )
        return gradients

    return forward if dy is None else partial(both_passes, dy.mT.contiguous())
