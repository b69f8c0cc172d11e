"""Read an MLP's linear layers without calling them, where that changes nothing."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ridgeline.nn.fp8 import FP8Linear
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.ops.mlp.api import as_matrix
from ridgeline.ops.mlp.calls import GemvOnly, Matrix
from ridgeline.runtime import torch_private
from ridgeline.runtime.e4m3 import E4M3


def replaced_forward(module: nn.Module, slot: str = "forward") -> Any:
    """Return what an instance holds in place of its class's `forward`, or None."""
    own = module.__dict__.get(slot)  # Dynamo in PyTorch 2.7 cannot trace vars
    return None if own is None or getattr(own, "__func__", None) is type(module).forward else own


def has_hooks(layer: Any) -> bool:
    """Whether a call does more than the class's `forward`."""
    return torch_private.may_have_hooks(layer) or replaced_forward(layer) is not None


def is_hooked(*modules: Any) -> bool:
    """Whether one of them has hooks, counting those that are registered for all modules."""
    return torch_private.may_have_global_hooks() or any(map(has_hooks, modules))


def why_called(layer: Any) -> str | None:
    """Return why a layer has to be called, or None if its weights say all that it does."""
    if type(layer) is not nn.Linear and type(layer) is not NVFP4Linear:
        return f"is a {type(layer).__module__}.{type(layer).__name__}, not a plain nn.Linear"
    if type(layer) is NVFP4Linear and layer.rotation is not None:
        return "rotates its input"
    return "has a hook" if has_hooks(layer) else None


def is_plain(weight: Any) -> bool:
    """A subclass of tensors is sharded or quantised in some other way."""
    return type(weight) is nn.Parameter or type(weight) is Tensor


def matrices(*layers: Any) -> list[Matrix] | None:
    """Return the layers' weights, or None if the layers have to be called."""
    if torch_private.may_have_global_hooks():
        return None
    found = []
    for layer in layers:
        if why_called(layer):
            return None
        if type(layer) is NVFP4Linear:
            found.append(Matrix(layer.codes, layer.scales, layer.global_scale, layer.bias))
        elif is_plain(weight := layer.weight):
            found.append(as_matrix(weight, layer.bias))
        else:
            return None
    return found


def matrix_or_module(layer: Any) -> Any:
    """Return a layer's weights, or the layer itself if it has to be called."""
    is_fp8 = type(layer) is FP8Linear and layer.block is None and not layer.rounds_input
    if is_fp8 and not is_hooked(layer):
        return GemvOnly(Matrix(layer.codes.view(E4M3), None, layer.scales, layer.bias), layer)
    return (matrices(layer) or [layer])[0]
