"""Argument checks."""

from __future__ import annotations

from typing import Any

import torch

from ridgeline.ops.norm.calls import NormCall
from ridgeline.runtime import checks

_FLOAT32 = torch.finfo(torch.float32)


def as_eps(eps: Any) -> float:
    if isinstance(eps, bool) or not isinstance(eps, (int, float)):
        raise TypeError(f"eps must be a number, got {type(eps).__name__}")
    return float(eps)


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
    if call.eps != 0 and not _FLOAT32.tiny <= call.eps <= _FLOAT32.max:
        raise ValueError(f"eps is {call.eps}, expected 0 or a positive number that float32 holds")
