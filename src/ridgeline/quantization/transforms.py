"""Read and write the run-time rotations of a compressed-tensors `transform_config`.

That library keeps each under `<layer>.<group>_<location>`, and stores a matrix that layers share only once.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ridgeline.integrations.nvfp4 import rotations
from ridgeline.integrations.nvfp4.rotations import GENERAL_KIND, HADAMARD_KINDS, Scheme, StoredRotation
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.quantization.selection import is_read_by_parent
from ridgeline.runtime import checks

_MERGED_INTO_WEIGHTS = ("weight_input", "weight_output")
_ON_LAYERS, _IN_ATTENTION = ("input", "output"), ("q_attn", "k_cache")
_LOCATIONS = (*_ON_LAYERS, *_IN_ATTENTION)
_CANCELS_WITHIN = 1e-3


class Rule(NamedTuple):
    """One entry of a group's `apply`."""

    scheme: Scheme
    location: str
    inverse: bool
    targets: list[str]
    ignore: list[str]

    def __str__(self) -> str:
        return f"the rotation {self.scheme.name!r} at the location {self.location!r}"


class Use(NamedTuple):
    rotation: StoredRotation
    layer: str
    location: str
    inverse: bool


def owner(key: str) -> str:
    """Return the name of the layer that a checkpoint's tensor belongs to, by itself or through a rotation."""
    parent = key.rpartition(".")[0]
    return parent.rpartition(".")[0] if parent.endswith(tuple(f"_{at}" for at in _LOCATIONS)) else parent


def _patterns(value: Any) -> list[str]:
    patterns = [value] if isinstance(value, str) else list(value or ())
    for pattern in patterns:
        try:
            re.compile(pattern.removeprefix("re:") if pattern.startswith("re:") else "")
        except re.error as error:
            raise ValueError(f"a rotation's target {pattern!r} is no regular expression: {error}") from None
    return patterns


def read_rules(config: dict[str, Any] | None) -> list[Rule]:
    """Return what must happen at run time."""
    rules = []
    for position, (name, group) in enumerate((config or {}).get("config_groups", {}).items()):
        for entry in group.get("apply", []):
            if entry["location"] in _MERGED_INTO_WEIGHTS:
                continue
            head_dim = None if group.get("head_dim") is None else checks.integer("head_dim", group["head_dim"], 1)
            scheme = Scheme(name, group["type"], head_dim, bool(group.get("randomize")), position)
            patterns = (_patterns(entry["targets"]), _patterns(entry.get("ignore")))
            rules.append(rule := Rule(scheme, entry["location"], bool(entry.get("inverse")), *patterns))
            if scheme.kind not in (*HADAMARD_KINDS, GENERAL_KIND):
                raise ValueError(
                    f"{rule} has the type {scheme.kind!r}, expected one of {(*HADAMARD_KINDS, GENERAL_KIND)}"
                )
            if rule.location not in _LOCATIONS:
                raise ValueError(f"{rule} is not supported")
    return rules


def _matches(name: str, module: nn.Module, patterns: list[str]) -> bool:
    classes = {kind.__name__ for kind in type(module).__mro__}
    return any(re.match(p[3:], name) if p.startswith("re:") else p == name or p in classes for p in patterns)


def _size(rule: Rule, name: str, module: nn.Module) -> int:
    if isinstance(module, nn.Linear):
        width = module.in_features if rule.location == "input" else module.out_features
    else:
        width = module.embedding_dim if isinstance(module, nn.Embedding) else 0
    size = rule.scheme.head_dim or width
    if not size or width % size:
        raise ValueError(f"{rule} has head_dim {rule.scheme.head_dim}, expected a divisor of the width of {name}")
    return size


def _places(rules: list[Rule], model: nn.Module) -> Iterator[tuple[Rule, str, int]]:
    modules, seen = dict(model.named_modules()), set()
    for rule in rules:
        found = [name for name, module in modules.items() if _matches(name, module, rule.targets)]
        if not found:
            raise ValueError(f"{rule} has the targets {rule.targets}, and {type(model).__name__} has none of them")
        for name in found:
            if _matches(name, modules[name], rule.ignore):
                continue
            if (place := (name, rule.scheme.name, rule.location)) in seen:
                raise ValueError(f"{rule} applies twice to {name}")
            if is_read_by_parent(name, modules.get(name.rpartition(".")[0])):
                raise ValueError(f"{rule} would never run on {name}, whose parent reads its weight directly")
            seen.add(place)
            yield rule, name, _size(rule, name, modules[name])


def _build(scheme: Scheme, size: int, prefix: str, matrix: Tensor | None, order: Tensor | None) -> StoredRotation:
    if matrix is None:
        if scheme.kind != "hadamard" or size & size - 1:
            raise ValueError(f"{prefix}.weight is missing")
        matrix = rotations.hadamard_matrix(size)
    checks.shape(f"{prefix}.weight", matrix, (size, size), "the rotation's")
    if not matrix.float().isfinite().all():
        raise ValueError(f"{prefix}.weight holds a NaN or an infinity")
    if order is None and scheme.randomize and scheme.kind in HADAMARD_KINDS:
        raise ValueError(f"{prefix}.perm is missing")
    if order is not None and (order.dim() != 1 or sorted(order.tolist()) != list(range(size))):
        raise ValueError(f"{prefix}.perm is not a permutation of {size} indices")
    return StoredRotation(scheme, matrix, order)


def _check_attention(uses: list[Use]) -> None:
    """Queries and keys are only multiplied with each other, so a rotation of both can be left out."""
    pairs: dict[tuple[str, str], list[Use]] = {}
    for use in uses:
        pairs.setdefault((use.layer, use.rotation.scheme.name), []).append(use)
    for (layer, name), pair in pairs.items():
        identity = torch.eye(pair[0].rotation.size, dtype=torch.float32, device="cpu")
        sides = [use.rotation(identity, use.inverse) for use in pair]
        if len(sides) != 2 or (sides[0] @ sides[1].T - identity).abs().max() > _CANCELS_WITHIN:
            raise ValueError(f"the rotation {name!r} does not cancel between the queries and keys of {layer}")


def _family(scheme: Scheme, size: int, inverse: bool) -> tuple[Scheme, int, bool]:
    """A layer with no matrix of its own has the first of its family."""
    return scheme, size, inverse and scheme.kind == GENERAL_KIND


def take(rules: list[Rule], model: nn.Module, tensors: dict[str, Tensor]) -> list[Use]:
    """Take the rotations' tensors from a checkpoint's, and return where the model needs them."""
    places = []
    shared: dict[Any, dict[str, Tensor]] = {}
    for rule, name, size in _places(rules, model):
        prefix = f"{name}.{rule.scheme.name}_{rule.location}"
        family = _family(rule.scheme, size, rule.inverse)
        own = {part: tensors.pop(f"{prefix}.{part}") for part in ("weight", "perm") if f"{prefix}.{part}" in tensors}
        shared[family] = own | shared.get(family, {})
        places.append((rule, name, prefix, family, own))
    uses: list[Use] = []
    built: dict[Any, StoredRotation] = {}
    for rule, name, prefix, family, own in places:
        differs = any(not torch.equal(tensor, shared[family][part]) for part, tensor in own.items())
        if (key := prefix if differs else family) not in built:
            parts = shared[family] | own
            built[key] = _build(rule.scheme, family[1], prefix, parts.get("weight"), parts.get("perm"))
        uses.append(Use(built[key], name, rule.location, rule.inverse))
    _check_attention([use for use in uses if use.location in _IN_ATTENTION])
    return [use for use in uses if use.location in _ON_LAYERS]


def apply(uses: list[Use], model: nn.Module) -> None:
    for use in uses:
        layer = model.get_submodule(use.layer)
        is_innermost = use.location == "input" and not layer._forward_pre_hooks
        if isinstance(layer, NVFP4Linear) and layer.rotation is None and is_innermost and use.rotation.is_plain:
            layer._set_rotation(use.rotation.size)
        else:
            rotations.attach(layer, use.rotation, use.location, use.inverse)


def _uses(model: nn.Module) -> list[Use]:
    modules = dict(model.named_modules())
    uses = [Use(found[0], name, *found[1:]) for name, m in modules.items() for found in rotations.attached(m)]
    own = {}
    for name, layer in modules.items():
        if isinstance(layer, NVFP4Linear) and (size := layer.rotation):
            if size not in own:
                scheme = Scheme(f"rotation{size}", "random-hadamard" if size & size - 1 else "hadamard", size)
                own[size] = StoredRotation(scheme, rotations.hadamard_matrix(size), None)
            uses.append(Use(own[size], name, "input", False))
    return sorted(uses, key=lambda use: (use.rotation.scheme.position, use.rotation.scheme.name))


def _group_names(uses: list[Use]) -> dict[Scheme, str]:
    """transformers sorts a configuration's keys, so groups are numbered if that would change their order."""
    names = {use.rotation.scheme: use.rotation.scheme.name for use in uses}
    if list(names.values()) == sorted(set(names.values())):
        return names
    return {scheme: f"{i:0{len(str(len(names)))}}_{scheme.name}" for i, scheme in enumerate(names)}


def describe(model: nn.Module) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
    """Return the `transform_config` of a model's rotations, and their tensors."""
    groups: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    firsts: dict[Any, StoredRotation] = {}
    uses = _uses(model)
    names = _group_names(uses)
    for rotation, layer, location, inverse in uses:
        scheme = rotation.scheme
        fields = {"type": scheme.kind, "head_dim": scheme.head_dim, "randomize": scheme.randomize}
        entries = groups.setdefault(names[scheme], fields).setdefault("apply", [])
        if not entries or (entries[-1]["location"], entries[-1]["inverse"]) != (location, inverse):
            entries.append({"location": location, "inverse": inverse, "targets": []})
        entries[-1]["targets"].append(layer)
        if firsts.get(family := _family(scheme, rotation.size, inverse)) is not rotation:
            firsts.setdefault(family, rotation)
            parts = {"weight": rotation.matrix(), "perm": rotation.order}
            tensors |= {f"{layer}.{names[scheme]}_{location}.{part}": t for part, t in parts.items() if t is not None}
    return {"config_groups": groups} if groups else None, tensors
