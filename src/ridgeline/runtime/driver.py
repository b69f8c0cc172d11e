"""Load binaries and launch them on PyTorch's streams through the CUDA driver."""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from ridgeline.runtime import device as devices
from ridgeline.runtime import nvrtc
from ridgeline.runtime.torch_private import current_stream

Launch = Callable[[int, bytes], None]
BOX_COLUMNS, TENSOR_MAP_BYTES = 64, 128  # as in tma.cuh
_API_VERSION = 12000
_CONFIG = struct.Struct("7I4xQQI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number


def _checked(subject: str, device: torch.device, status: Any, result: Any = None) -> Any:
    if status:
        raise RuntimeError(f"the CUDA driver refused {subject} on {device}: {status!r}")
    return result


@cache
def _context(device: torch.device) -> Any:
    from cuda.bindings import driver

    checked = partial(_checked, "a context", device)
    return checked(*driver.cuDevicePrimaryCtxRetain(checked(*driver.cuDeviceGet(device.index))))


@cache
def _function(name: str, *argument_types: Any) -> Any:
    """Return a driver function as ctypes calls it, which takes less host time than the bindings do."""
    from cuda.bindings import driver

    status, address, *_ = driver.cuGetProcAddress(name.encode(), _API_VERSION, 0)
    if status or not address:
        raise RuntimeError(f"the CUDA driver has no {name}: {status!r}")
    return ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(int(address))


@cache
def _pdl_attribute() -> Any:
    """Return the attribute of a programmatic dependent launch."""
    from cuda.bindings import driver

    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


@contextlib.contextmanager
def _in_context(device: torch.device) -> Iterator[None]:
    from cuda.bindings import driver

    _checked("a context", device, *driver.cuCtxPushCurrent(_context(device)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def tensor_map(device: torch.device, rows: int, columns: int, pitch: int, box_rows: int, address: int) -> bytes:
    """Pack the `TensorMap` of a matrix of 16-bit values, whose rows are `pitch` bytes apart."""
    from cuda.bindings import driver

    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    with _in_context(device):
        found = driver.cuTensorMapEncodeTiled(
            *(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, address),
            *([wide(columns), wide(rows)], [wide(pitch)], [narrow(BOX_COLUMNS), narrow(box_rows)], [narrow(1)] * 2),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(_checked("a tensor map", device, *found).getPtr(), TENSOR_MAP_BYTES)


def load(variant: nvrtc.Variant, threads: int, shared_bytes: int, device: torch.device) -> Launch:
    """Return `launch(blocks, parameters)` for the variant's function on `device`."""
    from cuda.bindings import driver

    checked = partial(_checked, variant.source.name, device)
    index, architecture, context = device.index, devices.gpu(device).architecture, _context(device)
    binary = nvrtc.cubin(variant, architecture)
    with _in_context(device):
        module = checked(*driver.cuModuleLoadData(binary))
        function = checked(*driver.cuModuleGetFunction(module, variant.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(*driver.cuFuncSetAttribute(function, limit, shared_bytes))

    text, address, pointer_to = ctypes.c_char_p, ctypes.c_void_p, ctypes.POINTER
    launch_kernel = _function("cuLaunchKernelEx", text, address, pointer_to(text), address)
    get_context = _function("cuCtxGetCurrent", pointer_to(address))
    uses_pdl = architecture >= devices.HOPPER and ("PDL", 1) in variant.parameters
    attributes, handle, own_context = _pdl_attribute().getPtr(), int(function), int(context)

    def launch(blocks: int, parameters: bytes) -> None:
        get_context(current := address())
        if current.value != own_context:  # another device's, or none on a thread that has not used CUDA yet
            with _in_context(device):
                return launch(blocks, parameters)
        config = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, current_stream(index), attributes, uses_pdl)
        if status := launch_kernel(config, handle, text(parameters), None):
            checked(driver.CUresult(status))
        return None

    return launch
