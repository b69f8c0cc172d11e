"""The same GEMM by PyTorch on dense weights, and by `humming-kernels` on its own layout of the same 4-bit ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.bench.baselines import optional
from ridgeline.bench.case import Baselines
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor


def _humming(package: Any, x: Tensor, weight: NVFP4Tensor) -> Callable[[], Any]:
    scheme = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    # The padding is what it needs for odd shapes.
    layer = package.HummingLayer(
        *weight.shape, scheme, pad_n_to_multiple=256, pad_k_to_multiple=128, torch_dtype=x.dtype
    )
    tensors = {"weight": weight.codes, "weight_scale": weight.scales, "weight_scale_2": weight.global_scale.view(1)}
    layer.to(x.device).load_from_tensors(tensors)
    layer.transform()
    return partial(layer, x)


def linear(x: Tensor, weight: NVFP4Tensor) -> Baselines:
    dense = "cuBLAS" if x.is_cuda else "dense"
    baselines: Baselines = {dense: lambda: partial(torch.nn.functional.linear, x, weight.dequantize(x.dtype))}
    if x.is_cuda and x.dtype != torch.float32 and (package := optional("humming.layer")):
        baselines["humming"] = partial(_humming, package, x, weight)
    return baselines
