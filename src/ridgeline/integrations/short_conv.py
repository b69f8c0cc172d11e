"""Layers of transformers of which only the short convolution has a kernel here.

Their `forward` calls functions of its own file for that, and differs from release to release. So it is kept, as a copy
in whose globals those names mean Ridgeline's.
"""

from __future__ import annotations

import sys
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from ridgeline.integrations import versions
from ridgeline.integrations.caches import LayerCache
from ridgeline.integrations.decisions import PatchDecision, own_class_name
from ridgeline.integrations.transformers import SILU
from ridgeline.ops.mamba.api import causal_conv1d_step
from ridgeline.ops.mamba.indexed import indexed_conv

_LAYERS = {
    f"transformers.models.{folder}.modeling_{folder}.{name}"
    for folder, name in (
        ("lfm2", "Lfm2ShortConv"),
        ("lfm2_moe", "Lfm2MoeShortConv"),
        ("qwen3_next", "Qwen3NextGatedDeltaNet"),
        ("qwen3_5", "Qwen3_5GatedDeltaNet"),
        ("qwen3_5_moe", "Qwen3_5MoeGatedDeltaNet"),
    )
}


def _convolve(x: Tensor, weight: Tensor, bias: Any = None, activation: str | None = None, **keywords: Any) -> Tensor:
    return indexed_conv(x, weight, bias, activation, keywords.get("seq_idx"), None).to(x.dtype)


def _update(x: Tensor, state: Tensor, weight: Tensor, bias: Any = None, activation: str | None = None) -> Tensor:
    return causal_conv1d_step(x.squeeze(2), weight, bias, activation, state=state)[..., None].to(x.dtype)


def _convolve_with_cache(
    conv: Any, x: Tensor, cache: Any, layer_idx: int, activation: str | None = None, **keywords: Any
) -> Tensor:
    if cache is None:
        return _convolve(x, conv.weight.squeeze(1), conv.bias, activation, **keywords)
    y = LayerCache(cache, layer_idx, x.shape[2]).convolve(conv, x.mT, activation, keywords.get("seq_idx"))
    return y.mT.to(x.dtype)


# Older releases call the first two, and newer ones the last.
_NAMES = {"causal_conv1d_fn": _convolve, "causal_conv1d_update": _update, "causal_conv1d_forward": _convolve_with_cache}


def _rebound(function: Any) -> FunctionType:
    """A decorator's closure gets the copy of what it wraps."""
    names, cells = function.__globals__, function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        cells = tuple(CellType(_rebound(wrapped)) if cell.cell_contents is wrapped else cell for cell in cells)
    else:
        names = names | _NAMES
        del names["__name__"]  # by which torch.compile would find the file's own
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_FORWARDS: dict[type, FunctionType] = {}


def _forward_of(kind: Any) -> FunctionType:
    if kind not in _FORWARDS:
        _FORWARDS[kind] = _rebound(kind.forward)
    return _FORWARDS[kind]


def forward(layer: nn.Module, *args: Any, **keywords: Any) -> Any:
    return _forward_of(type(layer))(layer, *args, **keywords)


def inspect(module: nn.Module) -> PatchDecision | None:
    if own_class_name(module) not in _LAYERS:
        return None
    if reason := versions.why_too_old(sys.modules["transformers"]):
        return f"{type(module).__name__}: it {reason}", None
    if (activation := getattr(module, "activation", None)) not in (None, *SILU):
        return f"{type(module).__name__}: its activation is {activation}, not SiLU", None
    _forward_of(type(module))  # which a compiler could not trace
    return f"the short convolution of a {type(module).__name__}", forward
