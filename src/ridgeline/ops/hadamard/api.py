"""The family's public function."""

from __future__ import annotations

from torch import Tensor

from ridgeline.ops.hadamard import checks
from ridgeline.ops.hadamard.calls import HadamardCall
from ridgeline.ops.hadamard.operations import HADAMARD
from ridgeline.runtime.dispatch import autocast


def hadamard(
    x: Tensor,
    scale: float | None = None,
    *,
    block_size: int | None = None,
    inverse: bool = False,
    signs: Tensor | None = None,
) -> Tensor:
    """Return `scale * H @ (signs * x)` along the last axis, summed in float32 and rounded once.

    H has n rows: a power of two, or 12, 20 or 28 times one, up to 2^20. There are derivatives of every order.

    Args:
        x: `(..., n)`, or with `block_size` any multiple of n wide.
        scale: By default `1 / sqrt(n)`, which makes the transform a rotation.
        block_size: n, to transform each slice of that many values by itself.
        inverse: Apply the transpose, `scale * signs * (H.T @ x)`. With the default scale it undoes the transform.
        signs: 1 or -1 for each value of the last axis, or of a block. Only their sign bits are read.
    """
    block_size = checks.as_size("block_size", block_size)
    call = HadamardCall(autocast(x), signs, checks.as_scale(scale), block_size, bool(inverse))
    return HADAMARD(call, checks.hadamard)[0]
