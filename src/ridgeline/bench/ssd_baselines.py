"""`mamba-ssm`'s Triton kernels, which need no build."""

from __future__ import annotations

import importlib.util
import sys
import types
from functools import cache
from typing import Any

from torch import Tensor

from ridgeline.bench.baselines import optional
from ridgeline.compat._imports import is_stand_in
from ridgeline.ops.mamba.api import causal_conv1d
from ridgeline.ops.mamba.calls import ConvBackwardCall
from ridgeline.ops.mamba.operations import CONV_BACKWARD


def _conv_forward(x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
    return causal_conv1d(x, weight, bias, "silu" if options[-1] else None)


def _conv_backward(x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor, *options: Any) -> list[Tensor]:
    *_, dx, _, silu = options
    return [dx, *CONV_BACKWARD.into(dx, ConvBackwardCall(x, weight, bias, silu, None, False, None, dy))]


@cache
def mamba_ssm() -> Any:
    """Return the package, or None. Without `causal-conv1d` it gets Ridgeline's convolution, which is no slower."""
    if "selective_scan_cuda" not in sys.modules and importlib.util.find_spec("selective_scan_cuda") is None:
        if importlib.util.find_spec("mamba_ssm") is None:
            return None
        sys.modules["selective_scan_cuda"] = types.ModuleType("selective_scan_cuda")  # only Mamba-1 calls it
    if (package := optional("mamba_ssm")) is None or is_stand_in(package):
        return None
    functions = package.ops.triton.ssd_combined
    if functions.causal_conv1d_fwd_function is None:
        functions.causal_conv1d_fwd_function, functions.causal_conv1d_bwd_function = _conv_forward, _conv_backward
    return package
