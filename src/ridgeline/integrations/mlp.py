"""Any model's gated MLPs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.integrations import mlp_layout
from ridgeline.integrations.decisions import PatchDecision, class_name
from ridgeline.integrations.mlp_layout import Layout
from ridgeline.nn import adapters, layers, pairs
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.ops.mlp import api
from ridgeline.ops.mlp.calls import ACTIVATIONS

_LAYOUT = "_ridgeline_layout"  # an accelerated MLP's attribute, as a plain tuple
# Those of the first release, whose pickled models lack that attribute.
_FIRST_LAYOUTS = (
    Layout(("gate_proj", "up_proj", "down_proj"), "act_fn"),
    Layout(("l1", "l2", "l3"), "act"),
    Layout(("gate_up_proj", "down_proj"), "activation_fn"),
)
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


def _layout(mlp: nn.Module) -> Layout:
    if _LAYOUT in mlp.__dict__:
        return Layout(*mlp.__dict__[_LAYOUT])
    return next(layout for layout in _FIRST_LAYOUTS if layout.layers[0] in mlp._modules)


def _activation(mlp: nn.Module, layout: Layout) -> str | None:
    return layout.function if layout.attribute is None else activation_name(getattr(mlp, layout.attribute))


def activation_name(function: Any) -> str | None:
    """Return its name, or None if it has to be called."""
    if not isinstance(function, nn.Module):
        return "gelu" if function is nn.functional.gelu else "silu" if function is nn.functional.silu else None
    if layers.has_hooks(function):
        return None
    if type(function) is nn.GELU:
        return "gelu" if function.approximate == "none" else "gelu_tanh"
    return _ACTIVATIONS.get(class_name(type(function)))


def inspect(module: nn.Module, recompute: bool, layouts: dict[nn.Module, Layout]) -> PatchDecision | None:
    """If it can be fused, its layout goes into `layouts`."""
    kind = type(module).__name__
    if class_name(type(module)).startswith("ridgeline.") or not mlp_layout.may_be_mlp(module):
        return None
    if (layout := mlp_layout.find(module)) is None:
        is_like = "down_proj" in module._modules
        return (f"{kind}: it does not compute just down(act(gate(x)) * up(x))", None) if is_like else None
    if reason := _obstacle(module, layout):
        return f"{kind}: {reason}", None
    layouts[module] = layout
    packed = any(isinstance(adapters.split(getattr(module, name))[0], NVFP4Linear) for name in layout.layers)
    options = (", NVFP4" if packed else "") + (", recomputed" if recompute else "")
    return f"fused MLP, {_activation(module, layout)}{options}", recomputing_mlp_forward if recompute else mlp_forward


def _obstacle(mlp: nn.Module, layout: Layout) -> str | None:
    for name in layout.layers:
        layer = adapters.split(getattr(mlp, name, None))[0]
        if reason := layers.why_called(layer):
            return f"its {name} {reason}"
        weight = layer._parameters.get("weight")
        # FSDP2 swaps its shards for whole weights during a call.
        if weight is not None and not layers.is_plain(weight) and type(weight).__name__ != "DTensor":
            return f"the weight of its {name} is a {type(weight).__name__}"
    if _activation(mlp, layout) is None:
        function = getattr(mlp, str(layout.attribute))
        return f"its activation, {getattr(function, '__name__', type(function).__name__)}, has a hook or no kernel"
    return None


def lay_out(mlps: dict[nn.Module, Layout], modules: Iterable[nn.Module]) -> None:
    """Note each one's layout. Lay gate and up side by side, unless that would untie them from others in `modules`."""
    weights = {p for module in modules for p in module.parameters(recurse=False) if type(p) is nn.Parameter}
    owners = Counter(weight.data_ptr() for weight in weights if weight.layout == torch.strided)
    for mlp, layout in mlps.items():
        vars(mlp)[_LAYOUT] = tuple(layout)
        pair = [getattr(mlp, name) for name in layout.layers[:-1]]
        found = [layer._parameters.get("weight") for layer in pair]
        if len(pair) == 2 and all(type(w) is nn.Parameter and owners[w.data_ptr()] == 1 for w in found):
            pairs.join(*pair)


def undo_layout(mlp: nn.Module) -> None:
    vars(mlp).pop(_LAYOUT, None)
    pairs.separate(mlp)


def is_gated(module: nn.Module) -> bool:
    """Whether `parts` can take it, in a model whose classes are known."""
    if _LAYOUT in vars(module):
        return True
    return any({*each.layers, each.attribute} <= module._modules.keys() for each in _FIRST_LAYOUTS)


def parts(mlp: nn.Module) -> tuple[list[nn.Module], str | None]:
    """Return an MLP's layers, and the name of its activation unless that has to be called."""
    layout = _layout(mlp)
    return [getattr(mlp, name) for name in layout.layers], _activation(mlp, layout)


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
