"""Argument checks that name the argument, what came and what was expected. None reads a GPU's memory."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ridgeline.runtime.layouts import working_dtype

_SINGLE_OR_HALF = (torch.float32, torch.float16, torch.bfloat16)
FLOATS = (*_SINGLE_OR_HALF, torch.float64)


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}, expected a dense tensor")
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor, expected a dense one")
    return value


def integer(name: str, value: Any, least: int) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = value.__index__()
    if value < least:
        raise ValueError(f"{name} is {value}, expected {least} or more")
    return value


def require_beside(name: str, value: object, leader: Tensor) -> Tensor:
    value = require_tensor(name, value)
    if value.device != leader.device:
        raise ValueError(f"{name} is on {value.device}, expected {leader.device} like the input")
    return value


def floating(name: str, value: Tensor) -> None:
    if require_tensor(name, value).dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {value.dtype}, expected float32, float16, bfloat16 or float64")


def float_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} is {dtype!r}, expected float32, float16, bfloat16 or float64")


def leader(name: str, value: Tensor, *axes: str) -> None:
    """Check the tensor that decides a call's dtype and device."""
    floating(name, value)
    if value.dim() != len(axes):
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected ({', '.join(axes)})")


def rows_of(name: str, value: Tensor, last_axis: str) -> None:
    """Check a leader that may have any leading axes."""
    floating(name, value)
    if value.dim() == 0:
        raise ValueError(f"{name} has shape (), expected (..., {last_axis})")


def shape(name: str, value: Tensor, expected: tuple[int, ...], axes: str) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {axes} = {tuple(expected)}")


def alike(name: str, value: Tensor | None, leader: Tensor) -> None:
    """Check a further activation."""
    value = require_beside(name, value, leader)
    if value.dtype != leader.dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, expected {leader.dtype} like the input")
    shape(name, value, leader.shape, "the input's shape")


def parameter(name: str, value: Tensor, leader: Tensor) -> None:
    """Check a filter or a state, whose precision may differ from the activations'."""
    require_beside(name, value, leader)
    if value.dtype not in _SINGLE_OR_HALF and value.dtype != leader.dtype:
        allowed = "a real floating dtype" if leader.dtype == torch.float64 else "float32, float16 or bfloat16"
        raise TypeError(f"{name} has dtype {value.dtype}, expected {allowed} beside {leader.dtype} input")


def optional(name: str, value: Tensor | None, leader: Tensor, expected: tuple[int, ...], axes: str) -> None:
    if value is not None:
        parameter(name, value, leader)
        shape(name, value, expected, axes)


def writable(name: str, state: Tensor | None) -> Tensor:
    """Check a tensor that a call overwrites."""
    state = require_tensor(name, state)
    if state.is_contiguous():
        return state
    reach = 1
    for stride, size in sorted(
        (stride, size) for stride, size in zip(state.stride(), state.shape, strict=True) if size > 1
    ):
        if stride < reach:
            raise ValueError(f"{name} is updated in place, but its elements overlap in memory; pass a clone")
        reach += stride * (size - 1)
    return state


def working_precision(name: str, state: Tensor | None, leader: Tensor) -> None:
    """Check a recurrent state, which would drift if every step rounded it to 16 bits."""
    if state is not None and state.dtype != working_dtype(leader):
        raise TypeError(f"{name} has dtype {state.dtype}, expected {working_dtype(leader)} beside {leader.dtype} input")


def pair(name: str, state: Any, kind: Any) -> tuple[Tensor, Tensor]:
    """Check a module's state, which is a named tuple of two tensors."""
    if not isinstance(state, (tuple, list)) or len(state) != len(kind._fields):
        raise TypeError(f"{name} must be a {kind.__name__} ({', '.join(kind._fields)}), got {type(state).__name__}")
    return state[0], state[1]


def integers(name: str, value: Tensor, leader: Tensor) -> None:
    if require_beside(name, value, leader).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {value.dtype}, expected int32 or int64")


def per_row_integers(name: str, value: Tensor, leader: Tensor, *length: int) -> None:
    integers(name, value, leader)
    shape(name, value, (leader.shape[0], *length), "(batch, length)" if length else "(batch,)")


def as_mask(mask: Any) -> Any:
    """Return a padding mask as booleans, true at real tokens."""
    return mask != 0 if mask is not None and isinstance(mask, Tensor) and mask.dtype != torch.bool else mask


def padding_mask(mask: Tensor | None, leader: Tensor, batch: int, length: int) -> None:
    if mask is not None:
        shape("padding_mask", require_beside("padding_mask", mask, leader), (batch, length), "(batch, length)")


def sequences(cu_seqlens: Tensor | None, leader: Tensor, length: int) -> int:
    """Return the number of sequences, which is the number of rows in a state."""
    batch = leader.shape[0]
    if cu_seqlens is None:
        return batch
    integers("cu_seqlens", cu_seqlens, leader)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}, expected (sequences + 1,)")
    if batch != 1:
        raise ValueError(f"with cu_seqlens the batch must be 1, got {batch}")
    if not torch.compiler.is_compiling() and cu_seqlens.is_cpu and type(cu_seqlens) is Tensor:
        bounds = cu_seqlens.tolist()
        if bounds[0] != 0 or bounds[-1] != length:
            raise ValueError(f"cu_seqlens runs from {bounds[0]} to {bounds[-1]}, expected 0 to the length, {length}")
        for start, end in pairwise(bounds):
            if end < start:
                raise ValueError(f"cu_seqlens falls from {start} to {end}, expected it never to fall")
    return cu_seqlens.shape[0] - 1
