"""The rotation in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ridgeline.ops.attention.calls import RotaryCall
from ridgeline.runtime.layouts import working_dtype


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    x, pairs = x.to(working_dtype(x)), x.shape[-1] // 2
    return x[..., :pairs], x[..., pairs:]


def rotary(call: RotaryCall) -> list[Tensor]:
    first, second = _halves(call.x)
    cos, sin = call.cos.unsqueeze(-2), (-call.sin if call.inverse else call.sin).unsqueeze(-2)
    return [torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(call.x.dtype)]


def table_gradients(call: RotaryCall, dy: Tensor) -> list[Tensor]:
    (first, second), (dfirst, dsecond) = _halves(call.x), _halves(dy)
    dcos, dsin = (dfirst * first + dsecond * second).sum(2), (dsecond * first - dfirst * second).sum(2)
    found = zip((dcos, -dsin if call.inverse else dsin), (call.cos, call.sin), strict=True)
    return [(gradient if table.dim() == 3 else gradient.sum(0)).to(table.dtype) for gradient, table in found]
