"""Read the LoRA adapters of linear layers without calling them, where that changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.nn import layers
from ridgeline.ops.mlp import api
from ridgeline.ops.mlp.calls import ACTIVATIONS
from ridgeline.ops.mlp.low_rank import LowRank
from ridgeline.runtime import torch_private
from ridgeline.runtime.dispatch import autocast, needs_gradients
from ridgeline.runtime.layouts import flat_rows

_PEFT = ("peft.tuners.lora.layer", "Linear")


class Adapted(nn.Module):
    """A layer with a trained adapter, for weights too coarse to merge it into. `B` holds the adapter's scale."""

    A: Tensor
    B: Tensor

    def __init__(self, base_layer: nn.Module, adapter: LowRank) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.register_buffer("A", adapter.A)
        self.register_buffer("B", adapter.B)

    def forward(self, x: Tensor) -> Tensor:
        return self.base_layer(x) + x @ self.A.T @ self.B.T


def is_peft(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == _PEFT


def _drops(dropout: Any) -> bool:
    return type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training)


def split(layer: Any) -> tuple[Any, list[LowRank]]:
    """Return the layer under the adapters, and those that are active. One that does more is its own base."""
    if (
        not (type(layer) is Adapted or is_peft(type(layer)))
        or layers.has_hooks(layer)
        or layers.has_hooks(layer.base_layer)
    ):
        return layer, []
    if type(layer) is Adapted:
        return layer.base_layer, [LowRank(layer.A, layer.B)]
    if layer.merged or layer.disable_adapters:  # with both, a call unmerges them
        return layer if layer.merged and layer.disable_adapters else layer.base_layer, []
    found = []
    for name in [name for name in layer.active_adapters if name in layer.lora_A]:
        dropout, factors = layer.lora_dropout[name], layers.matrices(layer.lora_A[name], layer.lora_B[name])
        if name in getattr(layer, "lora_variant", ()) or _drops(dropout) or layers.has_hooks(dropout):
            return layer, []
        if factors is None or any(factor.is_packed or factor.bias is not None for factor in factors):
            return layer, []
        found.append(LowRank(factors[0].weight, factors[1].weight * layer.scaling[name]))
    return layer.base_layer, found


def _joined(found: Sequence[LowRank], like: Tensor, layer: Any) -> LowRank:
    """Return any number of a layer's adapters as one."""
    if len(found) == 1:
        return found[0]
    parts = [*found, LowRank(like.new_empty(0, layer.in_features), like.new_empty(layer.out_features, 0))]
    return LowRank(torch.cat([part.A for part in parts]), torch.cat([part.B for part in parts], 1))


def with_low_rank(base: Any, found: Sequence[LowRank], x: Tensor) -> Tensor:
    """`base` gets rows, so that its result is no view and can be added to in place."""
    rows = flat_rows(x)
    y = base(rows)
    for A, B in found:
        y = y.addmm_(rows.to(y.dtype) @ A.to(y.dtype).T, B.to(y.dtype).T)
    return y.view(*x.shape[:-1], y.shape[1])


def linear(layer: Any, x: Any) -> Tensor:
    """Return `layer(x)`. peft would widen `x` to the adapters' float32, and pass over the result three more times."""
    base, found = split(layer) if not torch_private.may_have_global_hooks() else (layer, [])
    return with_low_rank(base, found, x) if found else layer(x)


def mlp(x: Any, own_layers: Sequence[Any], activation: str, recompute: bool) -> Tensor | None:
    """Run an MLP that has adapters on frozen layers, or return None. Its gate and up may be one layer."""
    if not torch_private.is_eager():
        return None
    bases, found = zip(*map(split, own_layers), strict=True)
    if (matrices := layers.matrices(*bases)) is None or needs_gradients([part for each in matrices for part in each]):
        return None
    x = autocast(x)
    adapters = [_joined(own, x, base) for base, own in zip(bases, found, strict=True)]
    if len(matrices) == 2:
        matrices[:1] = api.halves(matrices[0])
        adapters[:1] = [LowRank(adapters[0].A, half) for half in adapters[0].B.chunk(2)]
    return api.with_adapters(x, matrices, adapters, ACTIVATIONS.index(activation), recompute)
