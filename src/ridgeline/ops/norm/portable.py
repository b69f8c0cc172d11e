"""RMSNorm and its gradients in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ridgeline.ops.norm.calls import NormBackwardCall, NormCall
from ridgeline.runtime.layouts import flat_rows, working_dtype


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
