"""Linear layers with E4M3 weights and a scale for each output.

With `fp8="all"` they are FP8 GEMMs, with a scale for each token that is found on the fly. It is the token's own, so a
score does not depend on its batch. Otherwise the weights are expanded for each call, which any device can do.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ridgeline.models.evo2.fp8 import E4M3, straight_through
from ridgeline.ops.norm.api import FP8Rows, to_fp8
from ridgeline.runtime import device as devices
from ridgeline.runtime.dispatch import autocast


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" or (devices.is_nvidia(device) and devices.gpu(device).architecture >= devices.ADA)


def require_hardware(device: torch.device, dtype: torch.dtype) -> None:
    if not runs_on(device):
        raise ValueError(f"fp8='all' needs an NVIDIA GPU with FP8 (Ada, Hopper or newer), which {device} is not")
    if dtype == torch.float64:
        raise TypeError("fp8='all' cannot go with float64; use bfloat16 or float32")


def linear(x: Tensor | FP8Rows, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """The result is rounded to bfloat16, the only type that all of PyTorch's row-wise FP8 GEMMs give."""
    x = x if isinstance(x, FP8Rows) else to_fp8(x)
    rows, row_scales = x.codes.flatten(0, -2), x.scales.flatten(0, -2)
    weight, weight_scales = codes.view(E4M3).T, scales.float()[None]
    bias = None if bias is None else bias.bfloat16()
    if rows.is_cuda:
        y = torch._scaled_mm(
            rows, weight, row_scales, weight_scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )
    else:
        y = (rows.float() * row_scales) @ (weight.float() * weight_scales)
        y = (y if bias is None else y + bias).bfloat16()
    return y.to(x.dtype).unflatten(0, x.codes.shape[:-1])


class FP8Linear(nn.Linear):
    """Its weights are frozen. It is a subclass so that adapter libraries can wrap it."""

    codes: Tensor  # the E4M3 weights as bytes, which `to(dtype)` leaves alone
    scales: Tensor  # powers of two, so that expanding the weights is exact

    def __init__(self, in_features: int, out_features: int, bias: bool) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.rounds_input = in_features, out_features, False
        self.register_buffer("codes", torch.empty(out_features, in_features, dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(out_features, dtype=torch.float32))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_features)) if bias else None)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.codes

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.codes.view(E4M3).to(dtype).mul_(self.scales.to(dtype)[:, None])

    def forward(self, x: Tensor | FP8Rows) -> Tensor:  # type: ignore[override]
        if self.rounds_input or isinstance(x, FP8Rows):
            return linear(x, self.codes, self.scales, self.bias)
        x = autocast(x)
        return straight_through(x, self.dense, bias=self.bias)


def rounds_input(layer: nn.Module) -> bool:
    return type(layer) is FP8Linear and layer.rounds_input
