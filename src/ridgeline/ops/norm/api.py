"""The family's functions. Those that round to FP8 serve Ridgeline's models, and are not public."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ridgeline.ops.norm import checks, portable
from ridgeline.ops.norm.calls import FP8Rows, GatedCall, NormCall, ToFP8Call
from ridgeline.ops.norm.operations import GATED, NORM, NORM_FP8, TO_FP8


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, residual: Tensor | None = None, eps_outside: bool = False
) -> Any:
    """Return `weight * h / sqrt(mean(h**2) + eps)` along the last axis, where `h = x + residual`.

    It is computed in float32 and rounded once. Autocast casts nothing here, so a float32 residual stream stays so.

    Args:
        x: `(..., width)`.
        weight: `(width,)`, or None for no scaling. It may be float32 beside 16-bit input.
        eps: Zero or positive.
        residual: Of the shape of `x`, in its dtype or float32.
        eps_outside: Divide by `sqrt(mean(h**2)) + eps` instead, as Evo 2 does.

    Returns:
        `y` in the dtype of `x`, or with `residual` the pair `(y, h)`, with `h` in the residual's dtype.
    """
    results = NORM(NormCall(x, weight, residual, checks.as_eps(eps), bool(eps_outside)), checks.rms_norm)
    return results[0] if residual is None else tuple(results)


def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float = 1e-5,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = False,
) -> Tensor:
    """Return Mamba-2's `rms_norm(x * silu(z), weight)`, computed in float32 and rounded once.

    Args:
        x: `(..., width)`.
        z: The gate, of the shape and dtype of `x`.
        weight: `(width,)`. It may be float32 beside 16-bit input.
        eps: Zero or positive.
        group_size: So many adjacent values share a mean square. By default a whole row does.
        norm_before_gate: Return `rms_norm(x, weight) * silu(z)` instead.
    """
    call = GatedCall(x, z, weight, checks.as_eps(eps), checks.groups_of(x, group_size), bool(norm_before_gate))
    return GATED(call, checks.gated)[0]


def to_fp8(x: Tensor, factor: Tensor | None = None) -> FP8Rows:
    """Round `x * factor` to E4M3, under a scale for each row that brings its largest value between 128 and 256."""
    codes, scales = TO_FP8(ToFP8Call(x, factor), checks.to_fp8)
    return FP8Rows(codes, scales, x.dtype)


def weight_to_fp8(weight: Tensor) -> FP8Rows:
    """Return what `to_fp8` does, also on a GPU without FP8 and at any width. Weights are rounded only once."""
    codes, scales = portable.to_fp8(ToFP8Call(weight, None))
    return FP8Rows(codes, scales, weight.dtype)


def rms_norm_fp8(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, residual: Tensor | None = None, eps_outside: bool = False
) -> Any:
    """Return what `rms_norm` does, with `to_fp8(y)` in place of `y`, from one kernel."""
    codes, scales, *h = NORM_FP8(
        NormCall(x, weight, residual, checks.as_eps(eps), bool(eps_outside)), checks.rms_norm_fp8
    )
    y = FP8Rows(codes, scales, x.dtype)
    return y if residual is None else (y, h[0])
