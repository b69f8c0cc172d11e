"""The family's operations in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import silu

from ridgeline.ops.norm.calls import GatedBackwardCall, GatedCall, NormBackwardCall, NormCall, ToFP8Call
from ridgeline.runtime import e4m3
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


def both_gradients(call: NormBackwardCall) -> list[Tensor]:
    found = rms_norm_backward(call)
    return [found[0].to(call.dy.dtype), *found]


def _in_groups(call: GatedCall | GatedBackwardCall, *tensors: Tensor) -> list[Tensor]:
    shape = (call.groups, call.x.shape[-1] // call.groups)
    return [each.to(working_dtype(call.x)).unflatten(-1, shape) for each in tensors]


def gated(call: GatedCall) -> list[Tensor]:
    x, z, weight = _in_groups(call, call.x, call.z, call.weight)
    h = x if call.norm_before_gate else x * silu(z)
    y = h * (h.square().mean(-1, keepdim=True) + call.eps).rsqrt() * weight
    return [(y * silu(z) if call.norm_before_gate else y).flatten(-2).to(call.x.dtype)]


def gated_backward(call: GatedBackwardCall) -> list[Tensor]:
    x, z, weight, dy = _in_groups(call, call.x, call.z, call.weight, call.dy)
    gate, gated_x, weighted = silu(z), x * silu(z), dy * weight
    h = x if call.norm_before_gate else gated_x
    scale = (h.square().mean(-1, keepdim=True) + call.eps).rsqrt()
    through_scale = h * (scale * (weighted * gated_x * scale).mean(-1, keepdim=True))
    dgated = scale * (weighted if call.norm_before_gate else weighted - through_scale)
    dx = dgated * gate - scale * through_scale if call.norm_before_gate else dgated * gate
    dz = dgated * x * z.sigmoid() * (1 + z - gate)
    found = [each.flatten(-2).to(call.x.dtype) for each in (dz, dx)]
    found.append(flat_rows((dy * gated_x * scale).flatten(-2)).sum(0).to(call.weight.dtype))
    return [*found, (gated_x * scale * weight).flatten(-2).to(call.x.dtype)] if call.want_y else found


def to_fp8(call: ToFP8Call) -> list[Tensor]:
    values = (call.x if call.factor is None else call.x * call.factor).float()
    binade = (values.view(torch.int32) & _EXPONENT_BITS).amax(-1, keepdim=True).view(torch.float32)
    scales = (binade / _HEADROOM).clamp(min=torch.finfo(torch.float32).tiny)
    return [e4m3.rounded(values / scales), scales]


def rms_norm_fp8(call: NormCall) -> list[Tensor]:
    y, *h = rms_norm(call)
    return [*to_fp8(ToFP8Call(y, None)), *h]
