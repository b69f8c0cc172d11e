"""NVFP4 for whole models. `ridgeline.nvfp4` exports these."""

from ridgeline.integrations.nvfp4.loading import load_model
from ridgeline.integrations.nvfp4.quantizing import quantize_model
from ridgeline.integrations.nvfp4.readers import CheckpointWarning
from ridgeline.integrations.nvfp4.saving import save_model

__all__ = ["CheckpointWarning", "load_model", "quantize_model", "save_model"]
