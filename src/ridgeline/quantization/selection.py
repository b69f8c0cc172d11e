"""Decide which of a model's layers stay dense, and report on that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ridgeline.integrations import experts
from ridgeline.integrations.decisions import known_base
from ridgeline.integrations.patching import Report, innermost_forward
from ridgeline.nn.experts import NVFP4Experts
from ridgeline.nn.mamba import StepProjection
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.nn.quantized import Quantized, QuantizedLinear
from ridgeline.ops.nvfp4.calls import BLOCK

PRETRAINED = ("transformers.modeling_utils.PreTrainedModel",)
_HEADS = ("lm_head", "embed_out", "unembed", "head", "score", "classifier")
_ROUTERS = ("gate", "router", "shared_expert_gate")


def is_read_by_parent(name: str, parent: nn.Module | None) -> bool:
    """Whether a layer must stay dense, because its parent takes its weight instead of calling it."""
    return name.rpartition(".")[2] == "dt_proj" or isinstance(parent, nn.TransformerEncoderLayer)


def is_router(name: str, modules: Mapping[str, nn.Module]) -> bool:
    parent, _, own_name = name.rpartition(".")
    return own_name in _ROUTERS and hasattr(modules.get(parent), "experts")


def _towers(model: Any) -> set[nn.Module]:
    """Return what a transformers language model has beside its decoder, for images or sound."""
    if not (known_base(model, PRETRAINED) and model.can_generate()) or model.config.is_encoder_decoder:
        return set()
    has_others = any(name != "text_config" for name in model.config.sub_configs)
    return {*model.modules()} - {*model.get_decoder().modules()} if has_others else set()


class Selection:
    """With `is_loading`, the weights are still to come."""

    def __init__(self, modules: dict[str, Any], skip: Iterable[str], towers: bool, is_loading: bool = False) -> None:
        self.modules, self.skip, self.is_loading = modules, [skip] if isinstance(skip, str) else list(skip), is_loading
        self.heads = [m.get_output_embeddings() for m in modules.values() if hasattr(m, "get_output_embeddings")]
        self.owners = Counter(id(p) for module in modules.values() for p in module.parameters(recurse=False))
        self.towers = set() if towers else set().union(*map(_towers, modules.values()))
        # A model of ours names its sensitive parts so.
        parts = [m.get_submodule(name) for m in modules.values() for name in getattr(type(m), "_keep_dense", ())]
        self.kept = {module for part in parts for module in part.modules()}
        layers = [name for name, m in modules.items() if isinstance(m, (nn.Linear, Quantized)) or experts.is_dense(m)]
        for pattern in self.skip:
            if not any(self._matches(name, pattern) for name in layers):
                raise ValueError(f"skip has {pattern!r}, which matches no linear layer")

    @staticmethod
    def _matches(name: str, pattern: str) -> bool:
        """A pattern stands for whole components of a name, anywhere in it."""
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    def _why_unfit(self, name: str, module: nn.Module) -> str | None:
        parent_name, _, own_name = name.rpartition(".")
        parent = self.modules.get(parent_name)
        if isinstance(module, nn.Embedding):
            return "an embedding"
        if own_name in _HEADS or any(module is head for head in self.heads):
            return "the output head"
        if is_router(name, self.modules):
            return "a router of experts"
        if experts.is_dense(module):
            return experts.why_no_kernel(module)
        is_plain = type(module) in (nn.Linear, StepProjection) and "weight" in module._parameters
        if not (is_plain and isinstance(module, nn.Linear)):
            return f"{type(module).__name__}: not a plain nn.Linear"
        if is_read_by_parent(name, parent):
            return "its parent reads its weight directly"
        return f"{module.in_features} inputs are not a multiple of {BLOCK}" if module.in_features % BLOCK else None

    def why_dense(self, name: str, module: nn.Module) -> str | None:
        weights = [p for p in module.parameters(recurse=False) if p.dim() > 1]
        reasons = {
            "skipped on request": any(self._matches(name, pattern) for pattern in self.skip),
            "no part of the language model; see towers=": module in self.towers,
            "the model is too sensitive to errors there": module in self.kept,
            "an adapter": "lora_" in name,
            "its weight is tied to another module's": any(self.owners[id(weight)] > 1 for weight in weights),
            "its weight is not in memory": not self.is_loading and any(weight.is_meta for weight in weights),
            "its weight is sharded or already quantised": any(type(each) is not nn.Parameter for each in weights),
            "something else has replaced its forward": innermost_forward(module)[1] is not None,
        }
        return self._why_unfit(name, module) or next((reason for reason, holds in reasons.items() if holds), None)

    def reasons(self) -> dict[str, str | None]:
        """Return the modules with dense weights, each with why it stays so, or with None."""
        return {
            name: self.why_dense(name, module)
            for name, module in self.modules.items()
            if not isinstance(module, Quantized)
            and (isinstance(module, nn.Linear) or any(p.dim() > 1 for p in module.parameters(recurse=False)))
        }


def _described(module: Quantized) -> str:
    if isinstance(module, NVFP4Linear):
        return "NVFP4 linear layer" + ("" if module.rotation is None else f", rotated in blocks of {module.rotation}")
    return "NVFP4 experts" if isinstance(module, NVFP4Experts) else "FP8 linear layer"


def _quantised_values(module: nn.Module) -> int:
    if isinstance(module, NVFP4Experts):
        return sum(module.matrix(layer).shape.numel() for layer in module.layers)
    return module.in_features * module.out_features if isinstance(module, QuantizedLinear) else 0


def report(modules: Mapping[str, nn.Module], reasons: Mapping[str, str | None], notes: Mapping[str, str]) -> Report:
    replaced = {name: _described(module) for name, module in modules.items() if isinstance(module, Quantized)}
    replaced |= {name: f"{replaced[name]}, {note}" for name, note in notes.items()}
    counts = Counter({name: _quantised_values(modules[name]) for name in replaced})
    for name, parameter in modules[""].named_parameters():  # which gives a tied one once
        counts[name.rpartition(".")[0]] += parameter.numel()
    return Report(replaced, left={name: why for name, why in reasons.items() if why}, parameters=dict(counts))
