"""The family's operations: each joins its kernels to its PyTorch fallback."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.hadamard.calls import HadamardCall
from ridgeline.ops.hadamard.operations import HADAMARD
from ridgeline.ops.nvfp4 import calls, expanded, portable
from ridgeline.ops.nvfp4.calls import DequantizeCall, GemvCall, LinearCall, QuantizeCall, RotateCall
from ridgeline.ops.nvfp4.kernels import conversions, gemm
from ridgeline.runtime.dispatch import NO_FLOAT64, Operation, as_list, unchecked
from ridgeline.runtime.layouts import flat_rows, working_dtype
from ridgeline.runtime.plans import Implementation

_CHUNK_VALUES = 2**28  # bounds the memory of expanded weights


def _plan_linear(call: LinearCall, _: tuple[str, ...]) -> Implementation:
    expand = partial(DEQUANTIZE, check=unchecked)
    by_chunks = partial(expanded.linear, expand=expand, chunk_values=_CHUNK_VALUES)
    return gemm.plan_linear(call) or by_chunks


def _linear_backward(call: LinearCall, wanted: list[int], gradients: Sequence[Any]) -> list[Any]:
    """Both are made of differentiable calls, so there are derivatives of every order."""
    if (dy := gradients[0]) is None:
        return [None] * len(wanted)

    def of_x() -> Tensor:
        return LINEAR(call._replace(x=dy, bias=None, transposed=not call.transposed), unchecked)[0]

    def of_bias(bias: Any) -> Tensor:
        return flat_rows(dy).sum(0, dtype=torch.promote_types(bias.dtype, dy.dtype))

    return [of_x() if call._fields[i] == "x" else of_bias(call[i]) for i in wanted]


def _rotate_first(call: RotateCall) -> list[Tensor]:
    rotation = HadamardCall(call.w.to(working_dtype(call.w)), call.signs, None, call.rotation, False)
    return QUANTIZE(QuantizeCall(HADAMARD(rotation, unchecked)[0], call.global_scale, call.search), unchecked)


def _plan_rotate(call: RotateCall, _: tuple[str, ...]) -> Implementation:
    repeats = call.signs is None or len(call.signs) == call.rotation
    return (
        conversions.plan_quantize(call) if repeats and call.rotation in conversions.FUSED_ROTATIONS else _rotate_first
    )


DEQUANTIZE = Operation(
    "nvfp4_dequantize",
    DequantizeCall,
    plan=lambda call, _: conversions.plan_dequantize(call),
    portable=portable.dequantize,
    allocate=as_list(calls.dequantize_results),
    why_no_kernel=lambda call: NO_FLOAT64 if call.dtype is torch.float64 else None,
)
QUANTIZE = Operation(
    "nvfp4_quantize",
    QuantizeCall,
    plan=lambda call, _: conversions.plan_quantize(call),
    portable=portable.quantize,
    allocate=as_list(calls.quantize_results),
)
ROTATE = Operation(
    "nvfp4_rotate_and_quantize",
    RotateCall,
    plan=_plan_rotate,
    portable=_rotate_first,
    allocate=as_list(calls.quantize_results),
)
LINEAR = Operation(
    "nvfp4_linear",
    LinearCall,
    plan=_plan_linear,
    portable=portable.linear,
    allocate=as_list(calls.linear_results),
    gradients=_linear_backward,
)
GEMV = Operation(
    "nvfp4_gemv",
    GemvCall,
    plan=gemm.plan_gemv,
    portable=portable.gemv,
    allocate=as_list(calls.gemv_results),
)
