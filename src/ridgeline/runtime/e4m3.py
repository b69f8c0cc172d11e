"""Conversions to and from FP8 E4M3 on any device. MPS can hold its bytes, and has no arithmetic or casts for it."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
NAN_BYTE = 0x7F  # with either sign
_SIGN = 0x80


def has_casts(device: torch.device) -> bool:
    return device.type != "mps"


@cache
def float_format(exponent_bits: int, fraction_bits: int) -> list[float]:
    """Return the non-negative values of a small float, in the order of their codes."""
    steps, bias = 2**fraction_bits, 2 ** (exponent_bits - 1) - 1
    fields = (divmod(code, steps) for code in range(2**exponent_bits * steps))
    return [(min(exponent, 1) + fraction / steps) * 2.0 ** (max(exponent, 1) - bias) for exponent, fraction in fields]


def values_of_bytes(device: torch.device) -> Tensor:
    values = torch.tensor([*float_format(4, 3)[:-1], math.nan], dtype=torch.float32, device=device)
    return torch.cat([values, -values])


def nearest_bytes(magnitudes: Tensor) -> Tensor:
    """Return them as int32, of float32 magnitudes up to 448."""
    binade = ((magnitudes.view(torch.int32) >> 23) - 121).clamp(min=0)  # 0 up to twice the least normal number, 2^-6
    steps_a_unit = (127 + 9 - binade << 23).view(torch.float32)
    return 8 * binade + (magnitudes * steps_a_unit).round().int()


def rounded(values: Tensor) -> Tensor:
    """The values are float32, and either NaN or within the format's range."""
    if has_casts(values.device):
        return values.to(E4M3)
    codes = torch.where(values.isnan(), NAN_BYTE, nearest_bytes(values.abs().nan_to_num()))
    return codes.add_(values.signbit(), alpha=_SIGN).to(torch.uint8).view(E4M3)


def widened(codes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The codes are E4M3, or its bytes."""
    if has_casts(codes.device):
        return codes.view(E4M3).to(dtype)
    return values_of_bytes(codes.device).to(dtype)[codes.view(torch.uint8).int()]
