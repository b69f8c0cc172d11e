"""The family's operations in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ridgeline.ops.attention.calls import DecodeCall, RotaryCall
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


def _prepared(call: DecodeCall, heads: Tensor, norm: Tensor | None) -> Tensor:
    x = heads.to(working_dtype(heads))
    if norm is not None:
        x = x * (x.square().mean(-1, keepdim=True) + call.eps).rsqrt() * norm
    if call.cos is not None and call.sin is not None:
        cos, sin, turned = call.cos[call.positions], call.sin[call.positions], 2 * call.cos.shape[1]
        x = torch.cat([*rotary(RotaryCall(x[..., :turned], cos, sin, False, False)), x[..., turned:]], -1)
    return x.to(heads.dtype)


def decode(call: DecodeCall) -> list[Tensor]:
    (rows, key_heads, capacity, _), wide = call.keys.shape, working_dtype(call.q)
    ages = (call.positions[:, None] - torch.arange(capacity, device=call.q.device))[:, None, :, None]
    keys = torch.where(ages == 0, _prepared(call, call.k, call.k_norm)[:, :, None], call.keys)
    values = torch.where(ages == 0, call.v[:, :, None], call.values)
    is_unseen = (ages < 0) | (ages >= (call.window or capacity))
    q = _prepared(call, call.q, call.q_norm).unflatten(1, (key_heads, -1))
    scores = q.to(wide) @ keys.to(wide).mT * call.scale
    if call.softcap:
        scores = (scores / call.softcap).tanh() * call.softcap
    weights = scores.masked_fill(is_unseen.mT, -torch.inf).softmax(-1)
    y = weights @ values.to(wide).masked_fill(is_unseen, 0)  # what was never written may be NaN
    return [y.view(rows, -1, y.shape[-1]).to(call.q.dtype), keys, values]
