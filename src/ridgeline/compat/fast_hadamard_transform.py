"""The functions of `fast-hadamard-transform`, with its arguments. It need not be installed.

As there, the default scale is 1, and other widths are padded with zeros and cut back afterwards, which is no rotation.
Unlike its own, these run on any device, take up to 2^20 values, and have the right gradients for 20N and 28N.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import pad

from ridgeline.ops.hadamard.api import hadamard
from ridgeline.ops.hadamard.matrices import LARGEST_SIZE
from ridgeline.runtime import checks

__all__ = ["hadamard_transform", "hadamard_transform_12N", "hadamard_transform_20N", "hadamard_transform_28N"]


def _padded(x: Tensor, scale: float, order: int) -> Tensor:
    checks.rows_of("x", x, "dim")
    size, width = order, x.shape[-1]
    while size < width:
        size *= 2
    if size > LARGEST_SIZE:
        raise ValueError(f"x has width {width}, which needs a transform of {size}, expected at most {LARGEST_SIZE}")
    if size == width:
        return hadamard(x, scale)
    return hadamard(pad(x, (0, size - width)), scale)[..., :width].contiguous()


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    """Transform the last axis, padded to a power of two."""
    return _padded(x, scale, 1)


def hadamard_transform_12N(x: Tensor, scale: float = 1.0) -> Tensor:
    """Transform the last axis, padded to 12 times a power of two."""
    return _padded(x, scale, 12)


def hadamard_transform_20N(x: Tensor, scale: float = 1.0) -> Tensor:
    """Transform the last axis, padded to 20 times a power of two."""
    return _padded(x, scale, 20)


def hadamard_transform_28N(x: Tensor, scale: float = 1.0) -> Tensor:
    """Transform the last axis, padded to 28 times a power of two."""
    return _padded(x, scale, 28)
