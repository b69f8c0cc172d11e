"""Kernels as the launchers see them, and the packing of their one struct of parameters."""

from __future__ import annotations

import re
import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, starmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.runtime import driver, switches, torch_private
from ridgeline.runtime.layouts import as_rows
from ridgeline.runtime.nvrtc import Variant

WARP = 32
VECTOR_BYTES = 16
FRAGMENT = 8  # values, as in fragments.cuh
ELEMENT_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
ELEMENT_DTYPES = {name: dtype for dtype, name in ELEMENT_NAMES.items()}

# These mirror `Dtype` and `Array` in arrays.cuh.
_DTYPE_CODES = {dtype: code for code, dtype in enumerate((*ELEMENT_NAMES, torch.bool, torch.int32, torch.int64))}
_DTYPE_CODES |= dict.fromkeys((torch.uint8, torch.float8_e4m3fn, torch.int8, torch.int16), len(_DTYPE_CODES))
_AXES = 3
_SCRATCH_ALIGNMENT = 256
_MAP_ALIGNMENT = 64
_MAPS_KEPT = 512  # for each field of a plan, which all the layers of a model share
_ADDRESS = struct.Struct("q")


def kernel_name(*words: str, **options: bool) -> str:
    """Return what a profiler shows: the operation, its variant, and those options that are on."""
    return "_".join(("ridgeline", *words, *(option for option, is_on in options.items() if is_on)))


class Kernel:
    """One variant of a source file. It is compiled and loaded when it is first needed on a device.

    With the parameter PDL (programmatic dependent launch) it may start while the kernel before it still runs, from
    Hopper on. All its threads must then call `griddepcontrol_wait` before they read or write global memory.
    """

    def __init__(
        self, source: Path, threads: int, shared_bytes: int = 0, *, name: str = "", **parameters: int | str
    ) -> None:
        values = {**parameters, "SHARED_BYTES": shared_bytes}
        macros = tuple((key, value if isinstance(value, str) else int(value)) for key, value in values.items())
        self.variant = Variant(source, macros, name or kernel_name(re.sub(r"\W", "_", source.stem, flags=re.ASCII)))
        self.threads = threads
        self.shared_bytes = shared_bytes
        self._loaded: dict[torch.device, driver.Launch] = {}

    def configuration(self, blocks: int) -> str:
        macros = " ".join(f"{key}={value}" for key, value in self.variant.parameters)
        return f"{self.variant.name}: grid={blocks} block={self.threads} {self.variant.source.name} {macros}"

    def on(self, device: torch.device) -> driver.Launch:
        """Return `launch(blocks, parameters)`."""
        if device not in self._loaded:
            self._loaded[device] = driver.load(self.variant, self.threads, self.shared_bytes, device)
        return self._loaded[device]


def integers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def divisor(value: int) -> bytes:
    """Pack a `Divisor`, by the method of Granlund and Montgomery."""
    shift = max(value - 1, 0).bit_length()
    return integers(value, (2**32 * (2**shift - value)) // max(value, 1) + 1, shift)


def describe(tensor: Tensor | None, *, reverse: bool = False) -> bytes:
    """Pack a tensor of up to three axes as an `Array`, with its last axis reversed if asked."""
    if tensor is None or tensor.numel() == 0:  # an empty view may still have an address
        return integers(0, 0, *[0] * _AXES)
    address, strides = tensor.data_ptr(), list(tensor.stride())
    if reverse:
        address += (tensor.shape[-1] - 1) * strides[-1] * tensor.element_size()
        strides[-1] *= -1
    return integers(address, _DTYPE_CODES[tensor.dtype], *strides, *[0] * (_AXES - len(strides)))


class _Located(NamedTuple):
    """An `Array` whose address changes from call to call."""

    operand: int
    offset: int  # in bytes, from the operand's address
    rest: bytes


class _Mapped(NamedTuple):
    """A `TensorMap`, which is packed again for each new address. Such fields stand first."""

    operand: int
    pack: Callable[[int], bytes]


Field = bytes | _Located | _Mapped


class _Launch:
    def __init__(self, launch: driver.Launch, blocks: int, fields: Sequence[Field]) -> None:
        self._launch, self._blocks = launch, blocks
        self._maps = [field for field in fields if isinstance(field, _Mapped)]
        self._words, self._addresses = array("q"), []
        for field in fields:
            if isinstance(field, _Located):
                self._addresses.append((len(self._words), field.operand, field.offset))
                self._words.frombytes(integers(0) + field.rest)
            elif isinstance(field, bytes):
                self._words.frombytes(field)
        if self._maps:
            self._words.frombytes(bytes(-len(self._words.tobytes()) % _MAP_ALIGNMENT))

    def run(self, operands: tuple[Any, ...]) -> None:
        words = self._words[:]  # other threads may run the same plan
        for place, operand, offset in self._addresses:
            words[place] = operands[operand].data_ptr() + offset
        parameters = words.tobytes()
        if self._maps:
            parameters = b"".join([pack(operands[i].data_ptr()) for i, pack in self._maps]) + parameters
        self._launch(self._blocks, parameters)


def _allocator(layouts: list[Any], device: torch.device) -> Callable[[], list[Tensor]]:
    def allocate() -> list[Tensor]:
        return [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]

    # Inductor's way takes under half the time, but knows only the current device and never fills the memory.
    direct = torch_private.empty_strided_cuda
    if direct is None or device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return allocate
    index, current = device.index, torch_private.current_device
    if len(layouts) == 1:
        shape, strides, dtype = layouts[0]
        return lambda: [direct(shape, strides, dtype)] if current() == index else allocate()
    return lambda: list(starmap(direct, layouts)) if current() == index else allocate()


class Planner:
    """Works out launches from an example call, all but their addresses, so that repeating them costs little host time.

    The plan serves every call with the example's shapes, strides and dtypes. Its operands are known by name: the
    call's fields, and what each call allocates, of which `results` and `scratch` are examples. A call with a field
    `destination` brings the tensor for its first result.
    """

    def __init__(self, call: Any, results: dict[str, Tensor], scratch: dict[str, Tensor] | None = None) -> None:
        scratch, given = scratch or {}, call._asdict()
        if "destination" in given:
            first, *others = results
            given = {first if name == "destination" else name: each for name, each in given.items()}
            results = {name: results[name] for name in others}
        self._operands, self._has_destination = given | results | scratch, "destination" in call._fields
        self._device, self._results = call[0].device, len(results)
        self._launches: list[Callable[[tuple[Any, ...]], None]] = []
        self._layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in results.values()]
        # Each operand's index and offset in bytes. All scratch space is one allocation, since each costs host time.
        self._places = {name: (i, 0) for i, name in enumerate((*given, *results))}
        sizes = (ceil_div(t.nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT for t in scratch.values())
        *offsets, total = accumulate(sizes, initial=0)
        self._places |= {name: (len(call) + len(results), at) for name, at in zip(scratch, offsets, strict=True)}
        if scratch:
            self._layouts.append(((total // torch.float32.itemsize,), (1,), torch.float32))

    def array(self, name: str, view: Callable[[Tensor], Tensor] | None = None, *, reverse: bool = False) -> Field:
        """Return the `Array` of an operand, or of a view of it. It is absent if there is no such tensor."""
        example = self._operands.get(name)
        description = describe(example if example is None or view is None else view(example), reverse=reverse)
        if description == describe(None):
            return description
        operand, offset = self._places[name]
        offset += _ADDRESS.unpack_from(description)[0] - example.data_ptr()
        return _Located(operand, offset, description[_ADDRESS.size :])

    def tensor_map(self, name: str, box_rows: int, view: Callable[[Tensor], Tensor] = as_rows) -> Field:
        """Return the `TensorMap` of one of the call's 16-bit tensors. By default its leading axes count as one."""
        matrix = view(self._operands[name])
        rows, columns = matrix.shape
        pitch = matrix.element_size() * (matrix.stride(0) if rows > 1 else columns)
        pack = partial(driver.tensor_map, self._device, rows, columns, pitch, box_rows)
        return _Mapped(self._places[name][0], lru_cache(_MAPS_KEPT)(pack))

    def launch(self, kernel: Kernel, blocks: int, *parameters: Field) -> None:
        if blocks > 0:
            if switches.is_on("RIDGELINE_PRINT_CONFIG"):
                print(kernel.configuration(blocks), file=sys.stderr)
            self._launches.append(_Launch(kernel.on(self._device), blocks, parameters).run)

    def plan(self) -> Callable[[Any], list[Tensor]]:
        launches, results, allocate = self._launches, self._results, _allocator(self._layouts, self._device)

        def run(call: tuple[Any, ...]) -> list[Tensor]:
            allocated = allocate()
            operands = (*call, *allocated)
            for launch in launches:
                launch(operands)
            return allocated[:results]

        return (lambda call: [call.destination, *run(call)]) if self._has_destination else run


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
