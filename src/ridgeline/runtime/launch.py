"""Kernels as the launchers see them, and the packing of their one struct of parameters."""

from __future__ import annotations

import struct
from pathlib import Path

import torch
from torch import Tensor

from ridgeline.runtime import driver
from ridgeline.runtime.nvrtc import Variant

WARP = 32
ELEMENT_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

# These two mirror `Dtype` and `Array` in arrays.cuh.
_DTYPE_CODES = {dtype: code for code, dtype in enumerate((*ELEMENT_NAMES, torch.bool, torch.int32, torch.int64))}
_pack_array = struct.Struct("5q").pack
_PADDED = tuple(struct.Struct(f"{2 + axes}q{8 * (3 - axes)}x").pack for axes in range(4))
NO_ARRAY = _pack_array(0, 0, 0, 0, 0)


class Kernel:
    """One variant of a source file. It is compiled and loaded when it is first launched on a device."""

    def __init__(self, source: Path, threads: int, shared_bytes: int = 0, **parameters: int | str) -> None:
        values = {**parameters, "SHARED_BYTES": shared_bytes}
        self.variant = Variant(source, tuple((k, v if isinstance(v, str) else int(v)) for k, v in values.items()))
        self.threads = threads
        self.shared_bytes = shared_bytes
        self._loaded: dict[torch.device, driver.Launch] = {}

    def launch(self, device: torch.device, blocks: int, parameters: bytes) -> None:
        loaded = self._loaded.get(device)
        if loaded is None:
            loaded = self._loaded[device] = driver.load(self.variant, self.threads, self.shared_bytes, device)
        loaded(blocks, parameters)


def describe(tensor: Tensor | None) -> bytes:
    """Pack a tensor of up to three axes as an `Array`."""
    if tensor is None:
        return NO_ARRAY
    strides = tensor.stride()
    return _PADDED[len(strides)](tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], *strides)


def describe_transposed(tensor: Tensor) -> bytes:
    """Pack `tensor.transpose(1, 2)` without making the view."""
    batch, time, channel = tensor.stride()
    return _pack_array(tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], batch, channel, time)


def describe_reversed(matrix: Tensor) -> bytes:
    """Pack `matrix.flip(1)` without making the copy."""
    row, column = matrix.stride()
    last = matrix.data_ptr() + (matrix.shape[1] - 1) * column * matrix.element_size()
    return _pack_array(last, _DTYPE_CODES[matrix.dtype], row, -column, 0)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
