"""Check the transform's calls."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.hadamard import calls
from ridgeline.ops.hadamard.calls import HadamardCall
from ridgeline.ops.hadamard.matrices import LARGEST_SIZE, SIZES
from ridgeline.runtime import checks

_SUPPORTED = f"a power of two, or 12, 20 or 28 times one, up to {LARGEST_SIZE}"
_SIGN_DTYPES = (*checks.FLOATS, torch.int8, torch.int16, torch.int32, torch.int64)
_LARGEST_SCALE = torch.finfo(torch.float32).max


def as_scale(scale: Any) -> float | None:
    if scale is None or type(scale) is float:
        return scale
    if not isinstance(scale, (numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"scale must be a number or None, got {type(scale).__name__}")
    return float(scale)


def as_size(name: str, value: Any) -> int | None:
    if isinstance(value, bool):  # True would pass for 1, which changes nothing
        raise TypeError(f"{name} must be a size such as 16, got {value}")
    return None if value is None else checks.integer(name, value, 1)


def _is_supported(size: int) -> bool:
    # Comparisons, which a compiler can make with a symbolic size.
    return any([size == each for each in SIZES])  # noqa: C419


def _largest_block(width: int) -> int:
    return max([size for size in SIZES if width % size == 0])


def blocks(name: str, block_size: int | None, owner: str, width: int) -> None:
    """Check that a last axis can be transformed in blocks of this size, or whole."""
    if block_size is None:
        if width != 0 and not _is_supported(width):
            block = _largest_block(width)
            advice = f"pass {name}={block} to transform it in blocks" if block > 1 else f"no {name} but 1 divides it"
            raise ValueError(f"{owner} has width {width}, expected {_SUPPORTED}; {advice}, or pad it")
    elif not _is_supported(block_size):
        raise ValueError(f"{name} is {block_size}, expected {_SUPPORTED}")
    elif width % block_size:
        advice = f"the largest that does is {_largest_block(width)}"
        raise ValueError(f"{name} is {block_size}, which does not divide the width of {owner}, {width}; {advice}")


def finite_scale(scale: float | None) -> None:
    if scale is not None and not -_LARGEST_SCALE <= scale <= _LARGEST_SCALE:
        raise ValueError(f"scale is {scale}, expected a number that is finite in float32")


def signs(value: Tensor, x: Tensor, size: int) -> None:
    if checks.require_beside("signs", value, x).dtype not in _SIGN_DTYPES:
        raise TypeError(f"signs has dtype {value.dtype}, expected a floating or a signed integer dtype")
    if value.dim() != 1 or (value.shape[0] != size and value.shape[0] != x.shape[-1]):
        expected = f"({x.shape[-1]},)" + ("" if size == x.shape[-1] else f" or, for every block alike, ({size},)")
        raise ValueError(f"signs has shape {tuple(value.shape)}, expected {expected}")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError("signs requires a gradient, and has none; detach it")


def hadamard(call: HadamardCall) -> None:
    checks.rows_of("x", call.x, "n")
    blocks("block_size", call.block_size, "x", call.x.shape[-1])
    finite_scale(call.scale)
    if call.signs is not None:
        signs(call.signs, call.x, calls.size_of(call))
