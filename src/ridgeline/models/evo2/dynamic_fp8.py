"""`fp8="all"`: linear layers as FP8 GEMMs, with a scale for each output and one found on the fly for each token.

A token's scale is its own, so a score does not depend on its batch.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ridgeline.models.evo2.config import Config
from ridgeline.models.evo2.fp8 import E4M3, GEMM_MULTIPLE
from ridgeline.ops.norm.api import FP8Rows, to_fp8
from ridgeline.runtime import device as devices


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


class FP8Linear(nn.Module):
    codes: Tensor  # the E4M3 weights as bytes, which `to(dtype)` leaves alone
    scales: Tensor
    bias: Tensor | None

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        weight = to_fp8(dense.weight.detach())
        self.register_buffer("codes", weight.codes.view(torch.uint8))
        self.register_buffer("scales", weight.scales.flatten())
        self.register_buffer("bias", None if dense.bias is None else dense.bias.detach())

    def forward(self, x: Tensor | FP8Rows) -> Tensor:
        return linear(x, self.codes, self.scales, self.bias)


def convert(blocks: nn.ModuleList, config: Config) -> None:
    """Block 0 stays as it is. Its output has learnt to cancel the embedding, which magnifies any error in it."""
    if config.mlp_width % GEMM_MULTIPLE or config.width // config.heads % GEMM_MULTIPLE:
        raise ValueError(f"fp8='all' needs a head size and an MLP width that are multiples of {GEMM_MULTIPLE}")
    for module in [each for block in list(blocks)[1:] for each in block.modules() if not isinstance(each, nn.Linear)]:
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, name, FP8Linear(child))
