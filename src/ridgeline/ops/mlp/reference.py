"""The definition. In float64 it is the reference, and in another dtype it is plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, relu, silu

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
    "relu2": lambda x: relu(x) ** 2,
    "identity": lambda x: x,
}


def gated_mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    activation: str = "silu",
    biases: Sequence[Tensor | None] = (None, None, None),
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    def layer(i: int, values: Tensor) -> Tensor:
        bias = biases[i]
        return linear(values, weights[i].to(dtype), None if bias is None else bias.to(dtype))

    x = x.to(dtype)
    return layer(2, ACTIVATIONS[activation](layer(0, x)) * layer(1, x))


def fused_gemv(
    x: Tensor,
    layers: Sequence[tuple[Tensor, Tensor | None]],
    activation: str | None,
    residual: Tensor | None,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """`x` is already normalised, and each layer is a weight and a bias."""
    parts = [linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)) for weight, bias in layers]
    y = torch.cat(parts, 1) if activation is None else ACTIVATIONS[activation](parts[0]) * parts[1]
    return y if residual is None else y + residual
