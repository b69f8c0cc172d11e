"""Name the large modules that `accelerate` has no kernel for, for its report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from torch import nn

from ridgeline.integrations.decisions import class_name
from ridgeline.integrations.mlp_layout import is_linear

_LARGE = 0.01  # of all weights, in the modules of one class


def _size(module: nn.Module) -> int:
    """Count the values of its own matrices and of its layers'."""
    layers = [layer for layer in module.children() if is_linear(layer)]
    own = sum(each.numel() for each in module.parameters(recurse=False) if each.dim() > 1)
    return own + sum(layer.in_features * layer.out_features for layer in layers)  # type: ignore[operator,misc]


def _lineage(name: str) -> list[str]:
    """Return the name, and those of the modules that hold it."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) + 1)]


def find(modules: Mapping[str, nn.Module], decided: Collection[str]) -> dict[str, str]:
    """A lone linear layer or embedding needs no kernel, and a module that holds a decided one only joins its parts."""
    plain = {name for name, module in modules.items() if is_linear(module) or isinstance(module, nn.Embedding)}
    own = {name for name, module in modules.items() if class_name(type(module)).startswith("ridgeline.")}
    embeddings = [name for name in plain if isinstance(modules[name], nn.Embedding)]
    holders, covered = {each for name in (*decided, *embeddings) for each in _lineage(name)}, {*plain, *own, *decided}
    holders |= {name for name, module in modules.items() if isinstance(module, (nn.ModuleList, nn.Sequential))}
    sizes = {name: _size(module) for name, module in modules.items()}
    left = [name for name in modules if sizes[name] and name not in holders and covered.isdisjoint(_lineage(name))]
    by_class = Counter[type]()
    for name in left:
        by_class[type(modules[name])] += sizes[name]
    least = _LARGE * sum(sizes.values())
    large = [name for name in left if by_class[type(modules[name])] >= least]
    return {name: f"{type(modules[name]).__name__}: Ridgeline has no kernel for it" for name in large}
