"""Convolutions of many taps: Hyena's finite filter without its gates, and the activation in a pass of its own."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import silu

from ridgeline.ops.hyena.calls import FilterBackwardCall, FilterCall
from ridgeline.ops.hyena.operations import FILTER
from ridgeline.ops.mamba.calls import ConvCall
from ridgeline.runtime.dispatch import Operation, unchecked


def _as_filter(call: ConvCall) -> FilterCall:
    options: dict[str, Any] = {name: getattr(call, name) for name in ("state", "want_state", "cu_seqlens", "bias")}
    return FilterCall(call.x, None, None, call.weight, reverse=True, **options)


def forward(call: ConvCall) -> list[Tensor]:
    y, *final = FILTER(_as_filter(call), unchecked)
    return [silu(y, inplace=True) if call.silu else y, *final]


def backward(call: Any) -> list[Tensor]:
    dy, gradients = call.dy, FILTER.backward
    if call.silu:
        sums = FILTER(_as_filter(call._replace(want_state=False)), unchecked)[0]
        dy = torch.ops.aten.silu_backward(dy, sums, grad_input=sums)
    dx, dweight, *rest = cast(Operation, gradients)(FilterBackwardCall(*_as_filter(call), dy, call.dfinal), unchecked)
    return [dx, dweight, *reversed(rest)]  # the bias comes before the state here
