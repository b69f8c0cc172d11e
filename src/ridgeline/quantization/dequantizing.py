"""Give a quantised model dense weights again."""

from __future__ import annotations

import torch
from torch import nn

from ridgeline.integrations import experts
from ridgeline.integrations.patching import Report, named_modules
from ridgeline.nn.experts import NVFP4Experts
from ridgeline.nn.quantized import QuantizedLinear
from ridgeline.quantization import saving
from ridgeline.runtime import checks


def dequantize_model(model: nn.Module, *, dtype: torch.dtype | None = None) -> Report:
    """Expand a model's NVFP4 and FP8 weights in place, and report which. What rounding has lost stays lost.

    The layers become `nn.Linear`, and experts what they were, with weights that need no gradients until you ask for
    them. A transformers model's `save_pretrained` then writes a dense checkpoint.

    Args:
        dtype: Of the new weights. By default that of the model's others.
    """
    if dtype is not None:
        checks.float_dtype("dtype", dtype)
    modules, report = dict(named_modules(model)), Report()
    chosen = {name: each for name, each in modules.items() if isinstance(each, (QuantizedLinear, NVFP4Experts))}
    for name, module in chosen.items():
        if next(module.buffers()).is_meta:
            raise ValueError(f"{name} is not in memory; an offloaded model cannot be dequantised")
        if isinstance(module, NVFP4Experts) and "dense_class" not in vars(module):
            raise ValueError(f"{name or 'the module'} was never dense, so it has no class to return to; use its matrix")
    for name, module in chosen.items():
        if isinstance(module, NVFP4Experts):
            experts.make_dense(module, dtype or module.dense_dtype)
        else:
            module.make_dense(module.dequantize(dtype))
        report.restored[name] = type(module).__name__
    saving.hand_back_saving(modules[""])
    return report
