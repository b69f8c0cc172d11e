"""The gated MLPs of transformers and vortex. They are known by class, since others have the same attributes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ridgeline.integrations.decisions import PatchDecision, class_name, known_base, own_class_name
from ridgeline.nn import adapters, layers, pairs
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.ops.mlp import api
from ridgeline.ops.mlp.calls import ACTIVATIONS


class _Names(NamedTuple):
    layers: tuple[str, ...]  # gate, up and down, or the first two as one
    activation: str


_LLAMA = _Names(("gate_proj", "up_proj", "down_proj"), "act_fn")
_PHI3 = _Names(("gate_up_proj", "down_proj"), "activation_fn")
_VORTEX = _Names(("l1", "l2", "l3"), "act")
_MODELS = dict.fromkeys(("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Jamba"), _LLAMA)
_CLASSES = {
    f"transformers.models.{model.lower()}.modeling_{model.lower()}.{model}MLP": names
    for model, names in (_MODELS | {"Phi3": _PHI3}).items()
} | {"vortex.model.layers.ParallelGatedMLP": _VORTEX}
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.linear.Identity": "identity",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
    "transformers.activations.LinearActivation": "identity",
}


def _names(mlp: nn.Module) -> _Names:
    return _LLAMA if "gate_proj" in mlp._modules else _VORTEX if "l1" in mlp._modules else _PHI3


def activation_name(function: Any) -> str | None:
    """Return its name, or None if it has to be called."""
    if not isinstance(function, nn.Module):
        return "gelu" if function is nn.functional.gelu else "silu" if function is nn.functional.silu else None
    if layers.has_hooks(function):
        return None
    if type(function) is nn.GELU:
        return "gelu" if function.approximate == "none" else "gelu_tanh"
    return _ACTIVATIONS.get(class_name(type(function)))


def inspect(module: nn.Module, recompute: bool) -> PatchDecision | None:
    kind = type(module).__name__
    if not known_base(module, _CLASSES):
        is_like = "down_proj" in module._modules and not class_name(type(module)).startswith("ridgeline.")
        return (f"{kind}: not a class of MLP that Ridgeline knows", None) if is_like else None
    if reason := _obstacle(module):
        return f"{kind}: {reason}", None
    names = _names(module)
    packed = any(isinstance(adapters.split(getattr(module, name))[0], NVFP4Linear) for name in names.layers)
    activation = activation_name(getattr(module, names.activation))
    description = f"fused MLP, {activation}" + (", NVFP4" if packed else "") + (", recomputed" if recompute else "")
    return description, recomputing_mlp_forward if recompute else mlp_forward


def _obstacle(mlp: nn.Module) -> str | None:
    names = _CLASSES.get(own_class_name(mlp))
    if names is None:
        return "a subclass may compute something else"
    for name in names.layers:
        layer = adapters.split(getattr(mlp, name, None))[0]
        if reason := layers.why_called(layer):
            return f"its {name} {reason}"
        weight = layer._parameters.get("weight")
        # FSDP2 swaps its shards for whole weights during a call.
        if weight is not None and not layers.is_plain(weight) and type(weight).__name__ != "DTensor":
            return f"the weight of its {name} is a {type(weight).__name__}"
    function = getattr(mlp, names.activation)
    if activation_name(function) is None:
        return f"its activation, {getattr(function, '__name__', type(function).__name__)}, has a hook or no kernel"
    return None


def lay_out(mlps: list[nn.Module], modules: Iterable[nn.Module]) -> None:
    """Lay gate and up side by side, unless that would untie them from other parameters of `modules`."""
    weights = {p for module in modules for p in module.parameters(recurse=False) if type(p) is nn.Parameter}
    owners = Counter(weight.data_ptr() for weight in weights if weight.layout == torch.strided)
    for mlp in mlps:
        pair = [getattr(mlp, name) for name in _names(mlp).layers[:-1]]
        found = [layer._parameters.get("weight") for layer in pair]
        if len(pair) == 2 and all(type(w) is nn.Parameter and owners[w.data_ptr()] == 1 for w in found):
            pairs.join(*pair)


def parts(mlp: nn.Module) -> tuple[list[nn.Module], str | None]:
    """Return an MLP's layers, and the name of its activation unless that has to be called."""
    names = _names(mlp)
    return [getattr(mlp, name) for name in names.layers], activation_name(getattr(mlp, names.activation))


def _forward(mlp: nn.Module, recompute: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    # Adapters, hooks and 4-bit weights may have come since `accelerate`.
    own_layers, activation = parts(mlp)
    found = layers.matrices(*own_layers)
    if activation is None or len(args) + len(kwargs) != 1:
        return type(mlp).forward(mlp, *args, **kwargs)
    x = args[0] if args else next(iter(kwargs.values()))
    if found is None:
        y = adapters.mlp(x, own_layers, activation, recompute)
        return type(mlp).forward(mlp, *args, **kwargs) if y is None else y
    gate, up = found[:2] if len(found) > 2 else api.halves(found[0])
    return api.run(x, gate, up, found[-1], ACTIVATIONS.index(activation), recompute)


def mlp_forward(mlp: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    return _forward(mlp, False, args, kwargs)


def recomputing_mlp_forward(mlp: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    return _forward(mlp, True, args, kwargs)


FORWARDS = (mlp_forward, recomputing_mlp_forward)
