"""`weights="fp8"` and `"nvfp4"`: which layers are stored in fewer bits, and how."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.models.evo2.config import Config
from ridgeline.models.evo2.fp8 import GEMM_MULTIPLE
from ridgeline.nn import NVFP4Linear
from ridgeline.nn.fp8 import FP8Linear
from ridgeline.nn.quantized import QuantizedLinear
from ridgeline.ops.norm.api import weight_to_fp8
from ridgeline.ops.nvfp4.api import quantize

LAYERS: dict[str, Any] = {"fp8": FP8Linear, "nvfp4": NVFP4Linear}
# Block 0 stays as it is. Its output has learnt to cancel the embedding, which magnifies any error in it.
_COMPRESSED = re.compile(r"blocks\.[1-9]\d*\..*\.?weight(?<!short_weight)")


def is_compressed(name: str) -> bool:
    """Whether this tensor of a dense model is one that `weights=` converts."""
    return _COMPRESSED.fullmatch(name) is not None


def require_sizes(config: Config, kind: str) -> None:
    if config.mlp_width % GEMM_MULTIPLE or config.width // config.heads % GEMM_MULTIPLE:
        raise ValueError(f"{kind} needs a head size and an MLP width that are multiples of {GEMM_MULTIPLE}")


def replace_layers(model: nn.Module, kind: str) -> None:
    """Give a model on `meta` the layers of that kind."""
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and is_compressed(f"{name}.weight"):
            with torch.device("meta"):
                model.set_submodule(name, LAYERS[kind](layer.in_features, layer.out_features, layer.bias is not None))


def compress(weight: Tensor, kind: str) -> dict[str, Tensor]:
    """Return the buffers of a layer of that kind."""
    weight = weight.float() if weight.dtype == torch.float64 else weight
    if kind == "fp8":
        rows = weight_to_fp8(weight)
        return {"codes": rows.codes.view(torch.uint8), "scales": rows.scales.flatten()}
    packed = quantize(weight, search=True)
    return {
        "codes": packed.codes,
        "scales": packed.scales.view(torch.uint8),
        "global_scale": packed.global_scale.view(()),
    }


def kind_of(model: nn.Module) -> str | None:
    classes = set(map(type, model.modules()))
    return next((kind for kind, layer in LAYERS.items() if layer in classes), None)


def require_uniform(model: nn.Module) -> None:
    """A folder records one kind for all the layers that `weights=` converts."""
    kind = LAYERS.get(kind_of(model) or "", nn.Linear)
    for name, layer in model.named_modules():
        if type(layer) in (nn.Linear, *LAYERS.values()):
            expected = kind if is_compressed(f"{name}.weight") else nn.Linear
            if type(layer) is not expected or getattr(layer, "rotation", None):
                raise ValueError(f"{name} is {layer!r}, and a folder needs a plain {expected.__name__} there")


def dense(layer: Any, dtype: torch.dtype) -> Tensor:
    """Return the weights that a linear layer of any kind multiplies by."""
    return layer.dequantize(dtype) if isinstance(layer, QuantizedLinear) else layer.weight.to(dtype)
