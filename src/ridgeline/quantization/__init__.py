"""NVFP4 for whole models. `ridgeline.nvfp4` exports these."""

from ridgeline.quantization.dequantizing import dequantize_model
from ridgeline.quantization.loading import load_model
from ridgeline.quantization.on_load import NVFP4Config
from ridgeline.quantization.quantizing import quantize_model
from ridgeline.quantization.readers import CheckpointWarning
from ridgeline.quantization.saving import save_model

__all__ = ["CheckpointWarning", "NVFP4Config", "dequantize_model", "load_model", "quantize_model", "save_model"]
