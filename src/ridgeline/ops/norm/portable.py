"""The family's operations in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ridgeline.ops.norm.calls import NormBackwardCall, NormCall, ToFP8Call
from ridgeline.runtime.layouts import flat_rows, working_dtype

_EXPONENT_BITS = 0x7F800000
_HEADROOM = 128  # a row's largest code is from this to twice this


def _statistics(h: Tensor, call: NormCall | NormBackwardCall) -> tuple[Tensor, Tensor]:
    """Return the root of the mean square, with epsilon if that is inside, and what the row is multiplied by."""
    mean_square = h.square().mean(-1, keepdim=True)
    if not call.eps_outside:
        root = (mean_square + call.eps).sqrt()
        return root, root.reciprocal()
    is_zero = mean_square == 0  # where the root's slope would be infinite
    root = mean_square.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
    return root, (root + call.eps).reciprocal()


def rms_norm(call: NormCall) -> list[Tensor]:
    h = call.x if call.residual is None else call.x + call.residual
    wide = h.to(working_dtype(h))
    y = wide * _statistics(wide, call)[1]
    y = (y if call.weight is None else y * call.weight).to(call.x.dtype)
    return [y] if call.residual is None else [y, h]


def rms_norm_backward(call: NormBackwardCall) -> list[Tensor]:
    h, dy = (each.to(working_dtype(call.h)) for each in (call.h, call.dy))
    root, scale = _statistics(h, call)
    weighted, normalised = dy if call.weight is None else dy * call.weight, h * scale
    slope = (weighted * normalised).mean(-1, keepdim=True) / torch.where(root == 0, 1, root)
    dx = scale * (weighted - h * slope)
    found = [(dx if call.dh is None else dx + call.dh).to(call.h.dtype)]
    if call.weight is not None and call.want_dweight:
        found.append(flat_rows(dy * normalised).sum(0).to(call.weight.dtype))
    return found


def to_fp8(call: ToFP8Call) -> list[Tensor]:
    values = (call.x if call.factor is None else call.x * call.factor).float()
    binade = (values.view(torch.int32) & _EXPONENT_BITS).amax(-1, keepdim=True).view(torch.float32)
    scales = (binade / _HEADROOM).clamp(min=torch.finfo(torch.float32).tiny)
    return [(values / scales).to(torch.float8_e4m3fn), scales]


def rms_norm_fp8(call: NormCall) -> list[Tensor]:
    y, *h = rms_norm(call)
    return [*to_fp8(ToFP8Call(y, None)), *h]
