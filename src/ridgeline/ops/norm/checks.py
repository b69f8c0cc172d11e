"""Argument checks."""

from __future__ import annotations

from typing import Any

import torch

from ridgeline.ops.norm.calls import GatedCall, NormCall, ToFP8Call
from ridgeline.runtime import checks
from ridgeline.runtime.dispatch import needs_gradients

FP8_MULTIPLE = 16  # of the dimensions of an FP8 GEMM
_FLOAT32 = torch.finfo(torch.float32)


def as_eps(eps: Any) -> float:
    if isinstance(eps, bool) or not isinstance(eps, (int, float)):
        raise TypeError(f"eps must be a number, got {type(eps).__name__}")
    return float(eps)


def _eps(eps: float) -> None:
    if eps != 0 and not _FLOAT32.tiny <= eps <= _FLOAT32.max:
        raise ValueError(f"eps is {eps}, expected 0 or a positive number that float32 holds")


def rms_norm(call: NormCall) -> None:
    x, residual = call.x, call.residual
    checks.rows_of("x", x, "width")
    checks.optional("weight", call.weight, x, (x.shape[-1],), "(width,)")
    if residual is not None:
        checks.shape("residual", checks.require_beside("residual", residual, x), x.shape, "the input's shape")
        if residual.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
            raise TypeError(
                f"residual has dtype {residual.dtype}, expected {x.dtype} like x, or float32 beside 16 bits"
            )
    _eps(call.eps)


def groups_of(x: Any, group_size: Any) -> int:
    checks.rows_of("x", x, "width")
    if group_size is None:
        return 1
    if x.shape[-1] % checks.integer("group_size", group_size, least=1):
        raise ValueError(f"group_size is {group_size}, expected a divisor of the width, {x.shape[-1]}")
    return max(x.shape[-1] // group_size, 1)


def gated(call: GatedCall) -> None:
    checks.alike("z", call.z, call.x)
    checks.optional("weight", checks.require_tensor("weight", call.weight), call.x, (call.x.shape[-1],), "(width,)")
    _eps(call.eps)


def _fp8(call: NormCall | ToFP8Call) -> None:
    if (width := call.x.shape[-1]) == 0 or width % FP8_MULTIPLE:
        raise ValueError(f"x has a width of {width}, and FP8 needs a positive multiple of {FP8_MULTIPLE}")
    if call.x.dtype == torch.float64:
        raise TypeError("x has dtype torch.float64, and FP8 takes float32, float16 or bfloat16")
    if needs_gradients(call):
        raise RuntimeError("rounding to FP8 has no gradients; call it under torch.no_grad()")


def rms_norm_fp8(call: NormCall) -> None:
    rms_norm(call)
    _fp8(call)


def to_fp8(call: ToFP8Call) -> None:
    x, factor = call
    checks.rows_of("x", x, "width")
    if factor is not None:
        checks.shape("factor", checks.require_beside("factor", factor, x), x.shape, "the input's shape")
        if factor.dtype != x.dtype:
            raise TypeError(f"factor has dtype {factor.dtype}, expected {x.dtype} like x")
    _fp8(call)
