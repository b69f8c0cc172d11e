"""The FP8 input projections that the 1B, 20B and 40B were trained with.

Their weights also depend on the lossy accumulator of Hopper's FP8 tensor cores, above all in block 0. That block's
projection sees only the token, so it is a table, which is computed once with the accumulator emulated.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from ridgeline.models.evo2.config import VOCABULARY
from ridgeline.nn.fp8 import straight_through
from ridgeline.runtime import device as devices
from ridgeline.runtime.dispatch import autocast
from ridgeline.runtime.e4m3 import E4M3, rounded, widened
from ridgeline.runtime.layouts import flat_rows, with_leading_axes

LARGEST = torch.finfo(E4M3).max
_SMALLEST_NORMAL = torch.finfo(E4M3).tiny
GEMM_MULTIPLE = 16
_STEP = 32  # products that a tensor core adds at once
_FRACTION_BITS, _FLOAT32_FRACTION_BITS = 13, 23
_CHUNK_VALUES = {"cpu": 2**19, "cuda": 2**26}  # products at a time: a CPU does best within its cache


def to_e4m3(x: Tensor, scale: Tensor) -> Tensor:
    return rounded((x.float() * scale).clamp_(-LARGEST, LARGEST))


def _truncated(x: Tensor, fraction_bits: int) -> Tensor:
    return (x.view(torch.int32) & -(1 << (_FLOAT32_FRACTION_BITS - fraction_bits))).view(torch.float32)


def _exponents(x: Tensor) -> Tensor:
    """Return two to the power of each value's exponent in E4M3, or 0 for a zero."""
    return _truncated(x.abs().clamp(min=_SMALLEST_NORMAL), 0).masked_fill_(x == 0, 0)


def hopper_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.T` of E4M3 matrices as Hopper's fast accumulation gives it. Every step is exact in float32.

    A step aligns its products and the running sum to the largest exponent among them, cutting each toward zero at 13
    fraction bits, and cuts their total likewise.
    """
    total = torch.zeros(len(a), len(b), dtype=torch.float32, device=a.device)
    rows = max(_CHUNK_VALUES.get(a.device.type, _CHUNK_VALUES["cpu"]) // (len(b) * _STEP), 1)
    for a_step, b_step in zip(a.split(_STEP, 1), b.split(_STEP, 1), strict=True):
        a_step, b_step = widened(a_step), widened(b_step).T.contiguous()
        b_exponents = _exponents(b_step)
        for sums, factors in zip(total.split(rows), a_step.split(rows), strict=True):
            largest = (_exponents(factors)[..., None] * b_exponents).amax(1).maximum(_truncated(sums.abs(), 0))
            unit = largest.masked_fill_(largest == 0, 1) * 2.0**-_FRACTION_BITS
            units = (factors[..., None] * b_step).div_(unit[:, None]).trunc_().sum(1) + (sums / unit).trunc()
            sums.copy_(_truncated(units * unit, _FRACTION_BITS))
    return total


def token_table(embeddings: Tensor, norm: Tensor, eps: float, weight: Tensor, scales: Tensor) -> Tensor:
    """Return block 0's projection of every token. The norm rounds as vortex's does, since E4M3 magnifies any change."""
    x, norm = embeddings.bfloat16(), norm.bfloat16()
    normed = norm * (x / (x.norm(dim=-1, keepdim=True) * x.shape[-1] ** -0.5 + eps))
    products = hopper_matmul(to_e4m3(normed, scales[0]), to_e4m3(weight, scales[1]))
    return (products * scales.reciprocal().prod()).bfloat16()


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" or (devices.is_nvidia(device) and devices.gpu(device).architecture >= devices.ADA)


def require_hardware(device: torch.device, dtype: torch.dtype) -> None:
    if not runs_on(device):
        raise ValueError(f"fp8='all' needs an NVIDIA GPU with FP8 (Ada, Hopper or newer), which {device} is not")
    if dtype == torch.float64:
        raise TypeError("fp8='all' cannot go with float64; use bfloat16 or float32")


class TokenTable(nn.Module):
    table: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.empty(VOCABULARY, 3 * width))

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "block 0's FP8 projection is a table with no gradients; freeze embedding_layer and blocks.0.pre_norm"
            )
        return nn.functional.embedding(tokens, self.table)


def _expanded(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (widened(weight) * scales[1].float().reciprocal()).to(dtype)


def _scaled_product(weight: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    rows, inverses = to_e4m3(flat_rows(x), scales[0]), scales.float().reciprocal()
    y = torch._scaled_mm(
        rows, weight.T, inverses[0].clone(), inverses[1].clone(), out_dtype=x.dtype, use_fast_accum=True
    )
    return with_leading_axes(y, x)


class FP8Projection(nn.Module):
    """An FP8 GEMM on Hopper. Other devices accumulate otherwise, and do better with the input left unrounded."""

    codes: Tensor  # the E4M3 weights as bytes, which `to(dtype)` leaves alone
    scales: Tensor  # what the input and the weights are multiplied by before they are rounded

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("codes", torch.empty(3 * width, width, dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(2, dtype=torch.float32))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return _expanded(self.codes.view(E4M3), self.scales, dtype)

    def forward(self, x: Tensor) -> Tensor:
        """While all weights are trained, a parameter `master` stands for the codes."""
        x, master = autocast(x), self._parameters.get("master")
        weight = self.codes.view(E4M3) if master is None else to_e4m3(master.detach(), self.scales[1])
        is_hopper = devices.is_nvidia(x.device) and devices.gpu(x.device).architecture == devices.HOPPER
        is_fp8 = is_hopper and x.dtype != torch.float64 and x.shape[-1] % GEMM_MULTIPLE == 0
        product = partial(_scaled_product, weight, self.scales) if is_fp8 else None
        return straight_through(x, partial(_expanded, weight, self.scales), product, master)
