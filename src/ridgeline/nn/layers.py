"""Read an MLP's linear layers without calling them, where that changes nothing."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as modules

from ridgeline.mlp.calls import Matrix
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.runtime.dispatch import autocast_weight


def has_hooks(layer: Any) -> bool:
    """Whether a call does more than the class's `forward`."""
    own = layer.__dict__.get("forward")  # Dynamo in PyTorch 2.7 cannot trace vars
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or (own is not None and getattr(own, "__func__", None) is not type(layer).forward)
    )


def why_called(layer: Any) -> str | None:
    """Return why a layer has to be called, or None if its weights say all that it does."""
    if type(layer) is not nn.Linear and type(layer) is not NVFP4Linear:
        return f"is a {type(layer).__module__}.{type(layer).__name__}, not a plain nn.Linear"
    return "has a hook" if has_hooks(layer) else None


def is_plain(weight: Any) -> bool:
    """A subclass of tensors is sharded or quantised in some other way."""
    return type(weight) is nn.Parameter or type(weight) is Tensor


def matrices(*layers: Any) -> list[Matrix] | None:
    """Return the layers' weights, or None if the layers have to be called."""
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return None
    if modules._global_backward_hooks or modules._global_backward_pre_hooks:
        return None
    found = []
    for layer in layers:
        if why_called(layer):
            return None
        if type(layer) is NVFP4Linear:
            found.append(Matrix(layer.codes, layer.scales, layer.global_scale, layer.bias))
        elif is_plain(weight := layer.weight):
            found.append(Matrix(autocast_weight(weight), None, None, layer.bias))
        else:
            return None
    return found
