"""Linear layers with E4M3 weights.

The weights are expanded for each call, which any device can do. A layer that `rounds_input` is an FP8 GEMM instead,
with a scale for each token that is found on the fly. It is the token's own, so a result does not depend on its batch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ridgeline.nn.quantized import Mergeable, QuantizedLinear, change_class
from ridgeline.ops.norm.api import FP8Rows, to_fp8
from ridgeline.runtime.dispatch import autocast
from ridgeline.runtime.e4m3 import E4M3, widened
from ridgeline.runtime.layouts import flat_rows, with_leading_axes


class _StraightThrough(torch.autograd.Function):
    """The gradients pass by the roundings, and the expanded weights are not kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, master: Tensor | None, bias: Tensor | None, dense: Any, product: Any) -> Tensor:
        ctx.dense, ctx.dtype = dense, x.dtype
        ctx.save_for_backward(None if master is None else x)
        if product is not None:
            return product(x)
        with torch.autocast(x.device.type, enabled=False):
            return with_leading_axes(
                linear(flat_rows(x), dense(x.dtype), None if bias is None else bias.to(x.dtype)), x
            )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (wants_x, wants_master, wants_bias, *_), rows = ctx.saved_tensors, ctx.needs_input_grad, flat_rows(dy)
        dx = dy @ ctx.dense(ctx.dtype) if wants_x else None
        return dx, rows.T @ flat_rows(x) if wants_master else None, rows.sum(0) if wants_bias else None, None, None


def straight_through(
    x: Tensor,
    dense: Callable[[torch.dtype], Tensor],
    product: Callable[[Tensor], Tensor] | None = None,
    master: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Multiply by the weights that `dense` expands, or by `product`. Their gradient goes to `master`."""
    return _StraightThrough.apply(x, master, bias, dense, product)


def gemm(x: Tensor | FP8Rows, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """The result is rounded to bfloat16, the only type that all of PyTorch's row-wise FP8 GEMMs give."""
    x = x if isinstance(x, FP8Rows) else to_fp8(x)
    rows, row_scales = x.codes.flatten(0, -2), x.scales.flatten(0, -2)
    weight, weight_scales = codes.view(E4M3).T, scales.float()[None]
    bias = None if bias is None else bias.bfloat16()
    if rows.is_cuda:
        y = torch._scaled_mm(
            rows, weight, row_scales, weight_scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )
    else:
        y = (rows.float() * row_scales) @ (weight.float() * weight_scales)
        y = (y if bias is None else y + bias).bfloat16()
    return y.to(x.dtype).unflatten(0, x.codes.shape[:-1])


def expanded(codes: Tensor, scales: Tensor, block: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
    """`scales` are one for each row, or one for each block of so many rows and columns."""
    values, (rows, columns) = widened(codes, dtype), codes.shape
    if block is None:
        return values.mul_(scales[:, None])
    of_rows = scales.repeat_interleave(block[0], 0)[:rows]
    whole = columns // block[1]
    values[:, : whole * block[1]].unflatten(1, (whole, block[1])).mul_(of_rows[:, :whole, None])
    values[:, whole * block[1] :].mul_(of_rows[:, -1:])
    return values


class _Weight(Mergeable):
    """Not the codes themselves, which whatever reads `weight` would take for values."""

    dtype = torch.float32

    def __init__(self, layer: FP8Linear) -> None:
        self.layer, self.shape, self.device = layer, layer.codes.shape, layer.codes.device


class FP8Linear(QuantizedLinear):
    """`nn.Linear` with frozen FP8 weights."""

    codes: Tensor  # the E4M3 weights as bytes
    scales: Tensor  # float32 multipliers, as `expanded` takes them
    block: tuple[int, int] | None = None
    rounds_input = False

    def __init__(self, in_features: int, out_features: int, bias: bool) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.register_buffer("codes", torch.empty(out_features, in_features, dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(out_features, dtype=torch.float32))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_features)) if bias else None)

    @property
    def weight(self) -> _Weight:  # type: ignore[override]
        return _Weight(self)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return expanded(self.codes, self.scales, self.block, dtype or self.dense_dtype)

    def make_dense(self, weight: Tensor) -> None:
        super().make_dense(weight)
        vars(self).pop("block", None)
        vars(self).pop("rounds_input", None)

    def forward(self, x: Tensor | FP8Rows) -> Tensor:  # type: ignore[override]
        if self.rounds_input or isinstance(x, FP8Rows):
            return gemm(x, self.codes, self.scales, self.bias)
        return straight_through(autocast(x), self.dequantize, bias=self.bias)


def rounds_input(layer: nn.Module) -> bool:
    return type(layer) is FP8Linear and layer.rounds_input


def convert(layer: Any, codes: Tensor, scales: Tensor, block: tuple[int, int] | None) -> None:
    """Turn an `nn.Linear` into an `FP8Linear` in place."""
    layer.dense_dtype, layer.block = layer._parameters.pop("weight").dtype, block
    change_class(layer, FP8Linear)
    layer.register_buffer("codes", codes.view(torch.uint8))
    layer.register_buffer("scales", scales)
