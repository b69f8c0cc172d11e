"""Facts about the GPU, and whether the kernels can run on it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ridgeline.runtime import nvrtc

OLDEST_ARCHITECTURE = 80
ADA, HOPPER, BLACKWELL = 89, 90, 100
RESERVED_BYTES = 1024  # of shared memory, that CUDA adds to each block's
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory", "ALLOC_FAILED")


@dataclass(frozen=True, eq=False)
class Gpu:
    """What a route may depend on. Compared by identity, which keeps cached routing cheap."""

    architecture: int
    sm_count: int
    shared_bytes: int  # the most that one block can have

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """Return how many blocks of so much shared memory an SM holds."""
        return (self.shared_bytes + RESERVED_BYTES) // (shared_bytes + RESERVED_BYTES)


@cache
def gpu(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    return Gpu(
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,
    )


def is_nvidia(device: torch.device) -> bool:
    """PyTorch's builds for ROCm call AMD's GPUs "cuda" too."""
    return device.type == "cuda" and torch.version.cuda is not None


@cache
def why_no_kernels(device: torch.device) -> str | None:
    """Return why `device` takes the PyTorch fallback, or None if it runs the kernels."""
    if not is_nvidia(device):
        found = "this PyTorch is built for ROCm" if device.type == "cuda" else f"the device is {device}"
        return f"the kernels need an NVIDIA GPU, and {found}"
    architecture = gpu(device).architecture
    if architecture < OLDEST_ARCHITECTURE:
        return f"the kernels need sm_{OLDEST_ARCHITECTURE} or newer, and the GPU is sm_{architecture}"
    return nvrtc.why_unavailable(architecture)


def is_out_of_memory(error: BaseException) -> bool:
    """Of PyTorch's allocators, only CUDA's has a type of error for it."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def usable(name: torch.device | str | None) -> torch.device:
    """Return the device that a user named, with its index, or the best one."""
    try:
        return torch.empty(0, device=best_device() if name in (None, "") else name).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"the device {name!r} cannot be used: {error}") from None
