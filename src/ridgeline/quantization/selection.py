"""Decide which of a model's layers stay dense."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from ridgeline.integrations.patching import innermost_forward
from ridgeline.nn.mamba import StepProjection
from ridgeline.ops.nvfp4.calls import BLOCK

_HEADS = ("lm_head", "embed_out", "unembed", "head", "score", "classifier")
_ROUTERS = ("gate", "router", "shared_expert_gate")


def is_read_by_parent(name: str, parent: nn.Module | None) -> bool:
    """Whether a layer must stay dense, because its parent takes its weight instead of calling it."""
    return name.rpartition(".")[2] == "dt_proj" or isinstance(parent, nn.TransformerEncoderLayer)


class Selection:
    def __init__(self, modules: dict[str, nn.Module], skip: Iterable[str]) -> None:
        self.modules, self.skip = modules, [skip] if isinstance(skip, str) else list(skip)
        self.heads = [m.get_output_embeddings() for m in modules.values() if hasattr(m, "get_output_embeddings")]  # type: ignore[operator]
        self.owners = Counter(id(p) for module in modules.values() for p in module.parameters(recurse=False))
        layers = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
        for pattern in self.skip:
            if not any(self._matches(name, pattern) for name in layers):
                raise ValueError(f"skip has {pattern!r}, which matches no linear layer")

    @staticmethod
    def _matches(name: str, pattern: str) -> bool:
        """A pattern stands for whole components of a name, anywhere in it."""
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    def why_dense(self, name: str, module: nn.Module) -> str | None:
        parent_name, _, own_name = name.rpartition(".")
        parent = self.modules.get(parent_name)
        if isinstance(module, nn.Embedding):
            return "an embedding"
        if own_name in _HEADS or any(module is head for head in self.heads):
            return "the output head"
        is_plain = type(module) in (nn.Linear, StepProjection) and "weight" in module._parameters
        if not (is_plain and isinstance(module, nn.Linear)):
            return f"{type(module).__name__}: not a plain nn.Linear"
        reasons = {
            "skipped on request": any(self._matches(name, pattern) for pattern in self.skip),
            "its parent reads its weight directly": is_read_by_parent(name, parent),
            "a router of experts": own_name in _ROUTERS and hasattr(parent, "experts"),
            "an adapter": "lora_" in name,
            f"{module.in_features} inputs are not a multiple of {BLOCK}": module.in_features % BLOCK != 0,
            "its weight is tied to another module's": self.owners[id(module.weight)] > 1,
            "its weight is not in memory": module.weight.is_meta,
            "its weight is sharded or already quantised": type(module.weight) is not nn.Parameter,
            "something else has replaced its forward": innermost_forward(module)[1] is not None,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)
