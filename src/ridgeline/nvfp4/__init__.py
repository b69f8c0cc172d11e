"""NVFP4: 4-bit E2M1 values, with an E4M3 scale for each 16 and an fp32 scale over those."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ridgeline.nvfp4.ops import dequantize, gemv, linear, quantize
from ridgeline.nvfp4.swizzle import swizzle_scales, unswizzle_scales
from ridgeline.nvfp4.tensor import NVFP4Tensor

if TYPE_CHECKING:
    from ridgeline.integrations.nvfp4 import CheckpointWarning, load_model, quantize_model, save_model

__all__ = [
    "CheckpointWarning",
    "NVFP4Tensor",
    "dequantize",
    "gemv",
    "linear",
    "load_model",
    "quantize",
    "quantize_model",
    "save_model",
    "swizzle_scales",
    "unswizzle_scales",
]


def __getattr__(name: str) -> Any:
    # The functions on models stand above `ridgeline.nn`, which imports this package.
    if name in __all__:
        return getattr(importlib.import_module("ridgeline.integrations.nvfp4"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
