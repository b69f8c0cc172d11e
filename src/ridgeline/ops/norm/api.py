"""The family's public function."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ridgeline.ops.norm import checks
from ridgeline.ops.norm.calls import NormCall
from ridgeline.ops.norm.operations import NORM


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
