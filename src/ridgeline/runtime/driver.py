"""Load binaries and launch them on PyTorch's streams through the CUDA driver."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ridgeline.runtime import nvrtc
from ridgeline.runtime.device import card

Launch = Callable[[int, bytes], None]
_PARAMETER_BYTES = 4096  # CUDA's limit
_EARLY_START_ARCHITECTURE = 90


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


def load(variant: nvrtc.Variant, threads: int, shared_bytes: int, device: torch.device) -> Launch:
    """Return `launch(blocks, parameters)` for the variant's function on `device`."""
    from cuda.bindings import driver

    def checked(status: Any, result: Any = None) -> Any:
        if status:
            raise RuntimeError(f"the CUDA driver refused {variant.source.name} on {device}: {status!r}")
        return result

    index, architecture = device.index, card(device).architecture
    binary = nvrtc.cubin(variant, architecture)
    context = checked(*driver.cuDevicePrimaryCtxRetain(checked(*driver.cuDeviceGet(index))))

    @contextlib.contextmanager
    def in_context() -> Iterator[None]:
        checked(*driver.cuCtxPushCurrent(context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    with in_context():
        module = checked(*driver.cuModuleLoadData(binary))
        function = checked(*driver.cuModuleGetFunction(module, b"kernel"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(*driver.cuFuncSetAttribute(function, limit, shared_bytes))

    launch_kernel, current_context, own_context = driver.cuLaunchKernel, driver.cuCtxGetCurrent, int(context)
    current_stream, as_stream = torch._C._cuda_getCurrentRawStream, driver.CUstream
    starts_early = architecture >= _EARLY_START_ARCHITECTURE and ("EARLY_START", 1) in variant.parameters
    early = _EarlyStart(driver, threads, shared_bytes) if starts_early else None

    def launch(blocks: int, parameters: bytes) -> None:
        # The current context is another device's, or none on a thread that has not used CUDA yet.
        if int(current_context()[1]) != own_context:
            with in_context():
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
