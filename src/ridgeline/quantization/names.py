"""Between a checkpoint's names for its tensors and a transformers model's, by transformers' own rules."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ridgeline.quantization import transforms
from ridgeline.quantization.extras import require_transformers

# What checkpoints call an expert's layers. The first is the usual spelling, and the second Mixtral's.
EXPERT_LAYERS = (
    {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"},
    {"gate": "w1", "up": "w3", "down": "w2"},
)


class Names:
    def __init__(self, model: Any) -> None:
        self._model, self._loading = model, require_transformers("core_model_loading")
        rules = require_transformers("conversion_mapping").get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, self._loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, self._loading.WeightConverter)]
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._state = model.state_dict()

    def in_model(self, key: str) -> str:
        if self._modules.isdisjoint((key.rpartition(".")[0], transforms.owner(key))):
            for rule in self._renamings:
                key = rule.rename_source_key(key)[0]
        return key

    def as_published(self, keys: Iterable[str]) -> dict[str, str]:
        """Return the name that each has in the architecture's own checkpoints, where `in_model` undoes that."""
        rules, found = [rule.reverse_transform() for rule in reversed(self._renamings) if _is_reversible(rule)], {}
        for key in keys:
            published = key
            for rule in rules:
                published = rule.rename_source_key(published)[0]
            found[key] = published if self.in_model(published) == key else key
        return found

    def expert_layers(self) -> dict[str, str]:
        sources = [source for rule in self._converters for source in rule.source_patterns]
        return EXPERT_LAYERS[any(".w2." in source.replace("\\", "") for source in sources)]

    def _target(self, key: str, renamings: list[Any]) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        return self._loading.rename_source_key(key, renamings, self._converters, prefix, self._state)

    def is_used(self, key: str) -> bool:
        return key in self._state or self._target(key, self._renamings)[0] in self._state

    def converted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Stack, join or transpose dense tensors as transformers does while it loads. They are `in_model` already."""
        rules = {source: rule for rule in self._converters for source in rule.source_patterns}
        found, pending = {}, dict[str, Any]()
        for key in sorted(tensors, key=self._loading.dot_natural_key):
            fits = key in self._state and tensors[key].shape == self._state[key].shape
            target, source = (key, None) if fits else self._target(key, [])
            if source is None or target not in self._state:
                found[target if target in self._state and target not in tensors else key] = tensors[key]
                continue
            if target not in pending:
                pending[target] = copy.deepcopy(rules[source])
            pending[target].add_tensor(target, key, source, tensors[key])
        for target, rule in pending.items():
            try:
                results = rule.convert(target, model=self._model, config=self._model.config)
            except (KeyError, RuntimeError) as error:
                raise ValueError(f"the tensors that make up {target} do not fit together: {error}") from None
            found |= {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
        return found


def _is_reversible(rule: Any) -> bool:
    """The rules for names of long ago apply to every model, and would rename what was never called so."""
    return not any(old in source for source in rule.source_patterns for old in ("LayerNorm.", "weight_g", "weight_v"))
