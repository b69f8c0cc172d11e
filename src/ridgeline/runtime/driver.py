"""Load binaries and launch them on PyTorch's streams through the CUDA driver."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from ridgeline.runtime import nvrtc
from ridgeline.runtime.device import HOPPER, card

Launch = Callable[[int, bytes], None]
BOX_VALUES, TENSOR_MAP_BYTES = 64, 128  # as in boxes.cuh
_PARAMETER_BYTES = 4096  # CUDA's limit


class _Arguments(threading.local):
    """The driver copies the parameters during the launch, so a thread can reuse one buffer."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(_PARAMETER_BYTES)
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self.pointers)


class _EarlyStart(threading.local):
    """A thread's configuration for programmatic dependent launches of one kernel."""

    def __init__(self, driver: Any, threads: int, shared_bytes: int) -> None:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config = self.config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        config.attrs, config.numAttrs = [attribute], 1


_arguments = _Arguments()


def _checked(subject: str, device: torch.device, status: Any, result: Any = None) -> Any:
    if status:
        raise RuntimeError(f"the CUDA driver refused {subject} on {device}: {status!r}")
    return result


@cache
def _context(device: torch.device) -> Any:
    from cuda.bindings import driver

    checked = partial(_checked, "a context", device)
    return checked(*driver.cuDevicePrimaryCtxRetain(checked(*driver.cuDeviceGet(device.index))))


@contextlib.contextmanager
def _in_context(device: torch.device) -> Iterator[None]:
    from cuda.bindings import driver

    _checked("a context", device, *driver.cuCtxPushCurrent(_context(device)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def tensor_map(device: torch.device, lines: int, values: int, pitch: int, box_lines: int, address: int) -> bytes:
    """Pack the `TensorMap` of a matrix of 16-bit values, whose lines are `pitch` bytes apart."""
    from cuda.bindings import driver

    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    with _in_context(device):
        found = driver.cuTensorMapEncodeTiled(
            *(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, address),
            *([wide(values), wide(lines)], [wide(pitch)], [narrow(BOX_VALUES), narrow(box_lines)], [narrow(1)] * 2),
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
    index, architecture, context = device.index, card(device).architecture, _context(device)
    binary = nvrtc.cubin(variant, architecture)
    with _in_context(device):
        module = checked(*driver.cuModuleLoadData(binary))
        function = checked(*driver.cuModuleGetFunction(module, b"kernel"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(*driver.cuFuncSetAttribute(function, limit, shared_bytes))

    launch_kernel, current_context, own_context = driver.cuLaunchKernel, driver.cuCtxGetCurrent, int(context)
    current_stream, as_stream = torch._C._cuda_getCurrentRawStream, driver.CUstream
    starts_early = architecture >= HOPPER and ("EARLY_START", 1) in variant.parameters
    early = _EarlyStart(driver, threads, shared_bytes) if starts_early else None

    def launch(blocks: int, parameters: bytes) -> None:
        # The current context is another device's, or none on a thread that has not used CUDA yet.
        if int(current_context()[1]) != own_context:
            with _in_context(device):
                return launch(blocks, parameters)
        _arguments.buffer.raw = parameters
        stream = as_stream(current_stream(index))
        if early is None:
            checked(*launch_kernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, _arguments.address, 0))
        else:
            config = early.config
            config.gridDimX, config.hStream = blocks, stream
            checked(*driver.cuLaunchKernelEx(config, function, _arguments.address, 0))
        return None

    return launch
