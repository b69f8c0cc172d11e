"""transformers' modules of stacked experts: what they compute, and where their matrices lie.

All but Llama 4's declare that through the flags of `use_experts_implementation`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.integrations import mlp
from ridgeline.integrations.decisions import class_name
from ridgeline.nn import experts
from ridgeline.nn.experts import NVFP4Experts, PreroutedExperts
from ridgeline.ops.nvfp4.calls import BLOCK
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor

_LLAMA4 = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"
_GATED, _UNGATED = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")


def is_llama4(module: Any) -> bool:
    return class_name(vars(module).get("dense_class", type(module))) == _LLAMA4


def is_dense(module: nn.Module) -> bool:
    return "down_proj" in module._parameters and ("has_gate" in vars(module) or is_llama4(module))


def _is_transposed(module: nn.Module) -> bool:
    return is_llama4(module) or bool(module.is_transposed)


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    return _GATED if vars(module).get("has_gate", True) else _UNGATED


def activation(module: nn.Module) -> str | None:
    return mlp.activation_name(getattr(module, "act_fn", None))


def why_no_kernel(module: nn.Module) -> str | None:
    """Return why dense experts cannot become `NVFP4Experts`."""
    gate = getattr(type(module), "_apply_gate", None)
    if set(module._parameters) != set(parameter_names(module)) or vars(module).get("has_post_expert_norm"):
        return "experts with biases or norms of their own"
    if not (is_llama4(module) or (module.is_concatenated and getattr(gate, "__name__", "") == "_default_apply_gate")):
        return "experts with a gate of their own kind"
    if activation(module) is None:
        return "experts whose activation has no kernel"
    if odd := [each.shape[2] for each in matrices(module).values() if each.shape[2] % BLOCK]:
        return f"{odd[0]} inputs are not a multiple of {BLOCK}"
    return None


def split(module: nn.Module, name: str, stacked: Tensor) -> dict[str, Tensor]:
    """View the values of one parameter as `(experts, outputs, inputs)` for each of gate, up and down that it holds."""
    layers = name.removesuffix("_proj").split("_")
    return dict(zip(layers, (stacked.mT if _is_transposed(module) else stacked).chunk(len(layers), 1), strict=True))


def matrices(module: nn.Module) -> dict[str, Tensor]:
    parts = [split(module, name, module.get_parameter(name).detach()) for name in parameter_names(module)]
    return parts[0] | parts[1]


def joined(module: nn.Module, dense: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the parameters that have these `matrices`."""
    first = torch.cat([dense["gate"], dense["up"]], 1) if "gate" in dense else dense["up"]
    found = zip(parameter_names(module), (first, dense["down"]), strict=True)
    return {name: (each.mT if _is_transposed(module) else each).contiguous() for name, each in found}


def routing(module: nn.Module, *args: Any, **keywords: Any) -> tuple[Tensor, ...]:
    """Return the rows, their experts and the weights of those, from a call's arguments."""
    given = (*args, *(keywords[name] for name in ("hidden_states", "top_k_index", "top_k_weights") if name in keywords))
    return experts.as_routed(given[0], len(module.get_parameter("down_proj"))) if is_llama4(module) else given[:3]


def convert(module: nn.Module, weights: Mapping[str, NVFP4Tensor]) -> None:
    kind = PreroutedExperts if is_llama4(module) else NVFP4Experts
    experts.convert(module, kind, weights, str(activation(module)))


def make_dense(module: NVFP4Experts, dtype: torch.dtype) -> None:
    dense = joined(module, {layer: module.matrix(layer).dequantize(dtype) for layer in module.layers})
    module._become(vars(module).pop("dense_class"), dense)
    del module.activation
