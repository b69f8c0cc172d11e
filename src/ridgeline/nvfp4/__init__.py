"""NVFP4: 4-bit E2M1 values, with an E4M3 scale for each 16 and an fp32 scale over those."""

from ridgeline.nvfp4.tensor import NVFP4Tensor
from ridgeline.ops.mlp.experts.api import experts
from ridgeline.ops.nvfp4.api import dequantize, gemv, linear, quantize
from ridgeline.ops.nvfp4.swizzle import swizzle_scales, unswizzle_scales
from ridgeline.quantization import (
    CheckpointWarning,
    NVFP4Config,
    dequantize_model,
    load_model,
    quantize_model,
    save_model,
)

__all__ = [
    "CheckpointWarning",
    "NVFP4Config",
    "NVFP4Tensor",
    "dequantize",
    "dequantize_model",
    "experts",
    "gemv",
    "linear",
    "load_model",
    "quantize",
    "quantize_model",
    "save_model",
    "swizzle_scales",
    "unswizzle_scales",
]
