"""Kernels as the launchers see them, and the packing of their one struct of parameters."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial
from operator import add, itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.runtime import driver
from ridgeline.runtime.nvrtc import Variant

WARP = 32
ELEMENT_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

# These mirror `Dtype` and `Array` in arrays.cuh.
_DTYPE_CODES = {dtype: code for code, dtype in enumerate((*ELEMENT_NAMES, torch.bool, torch.int32, torch.int64))}
_AXES = 3
_ADDRESS = struct.Struct("q")
_address_of = Tensor.data_ptr


class Kernel:
    """One variant of a source file. It is compiled and loaded when it is first needed on a device."""

    def __init__(self, source: Path, threads: int, shared_bytes: int = 0, **parameters: int | str) -> None:
        values = {**parameters, "SHARED_BYTES": shared_bytes}
        self.variant = Variant(source, tuple((k, v if isinstance(v, str) else int(v)) for k, v in values.items()))
        self.threads = threads
        self.shared_bytes = shared_bytes
        self._loaded: dict[torch.device, driver.Launch] = {}

    def on(self, device: torch.device) -> driver.Launch:
        """Return `launch(blocks, parameters)`."""
        if device not in self._loaded:
            self._loaded[device] = driver.load(self.variant, self.threads, self.shared_bytes, device)
        return self._loaded[device]


def integers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def describe(tensor: Tensor | None, *, reverse: bool = False) -> bytes:
    """Pack a tensor of up to three axes as an `Array`, with its last axis reversed if asked."""
    if tensor is None or tensor.numel() == 0:  # an empty view may still have an address
        return integers(0, 0, *[0] * _AXES)
    address, strides = tensor.data_ptr(), list(tensor.stride())
    if reverse:
        address += (tensor.shape[-1] - 1) * strides[-1] * tensor.element_size()
        strides[-1] *= -1
    return integers(address, _DTYPE_CODES[tensor.dtype], *strides, *[0] * (_AXES - len(strides)))


class Plan:
    """Launches with everything but the addresses worked out, so that repeating them costs little host time.

    A plan is built from an example call and serves every call with the same shapes, strides and dtypes.
    Its operands are the call's arguments, then the tensors that it allocates.

    Args:
        allocated: Examples of what each call allocates: `results` results, then scratch space.
        arrays: For each `Array` at the start of the parameters, its operand's index and its example's description.
        tails: The rest of the parameters, for each launch.
    """

    def __init__(
        self,
        kernel: Kernel,
        blocks: int,
        call: Sequence[Any],
        allocated: Sequence[Tensor],
        results: int,
        arrays: Sequence[tuple[int | None, bytes]],
        tails: Sequence[bytes],
    ) -> None:
        self._launch, self._blocks, self._results, self._tails = kernel.on(allocated[0].device), blocks, results, tails
        self._allocators = [
            partial(torch.empty_strided, tuple(t.shape), t.stride(), dtype=t.dtype, device=t.device) for t in allocated
        ]
        self._offsets: list[int] = []  # in bytes, from each operand's address to its array's
        self._fields: list[Any] = [b""]  # fixed bytes, with the addresses' places between them
        operands, indices = (*call, *allocated), []
        for index, description in arrays:
            if index is None or description == describe(None):
                self._fields[-1] += description
            else:
                indices.append(index)
                self._offsets.append(_ADDRESS.unpack_from(description)[0] - operands[index].data_ptr())
                self._fields += [0, description[_ADDRESS.size :]]
        self._select = itemgetter(*indices)
        self._pack = struct.Struct("=" + "q".join(f"{len(fixed)}s" for fixed in self._fields[::2])).pack

    def __call__(self, call: tuple[Any, ...]) -> list[Tensor]:
        allocated = [allocate() for allocate in self._allocators]
        fields = self._fields.copy()
        fields[1::2] = map(add, map(_address_of, self._select((*call, *allocated))), self._offsets)
        arrays = self._pack(*fields)
        for tail in self._tails:
            self._launch(self._blocks, arrays + tail)
        return allocated[: self._results]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
