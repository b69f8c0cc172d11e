"""The plan cache: remember what runs a call, by all that checks and plans may depend on."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from ridgeline.runtime.torch_private import TensorGuards, is_zero_tensor

Implementation = Callable[[Any], list[Tensor]]

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_FACTS = attrgetter("shape", "dtype", "device")
_TRACKED_FACTS = attrgetter("shape", "dtype", "device", "requires_grad")
_MAX_PLANS = 4096
_MAX_SHORTCUTS = 8  # for one shape of the first argument


def holds_values(argument: Any) -> bool:
    """Whether it is a tensor whose memory holds its values. PyTorch's dispatcher has to resolve any other."""
    return type(argument) in _PLAIN_TYPES and not (argument.is_neg() or is_zero_tensor(argument))


def _signature(call: Any) -> tuple[Any, ...]:
    facts = _TRACKED_FACTS if torch.is_grad_enabled() else _FACTS
    return tuple([(facts(a), a.stride()) if holds_values(a) else a for a in call])


def _getter(indices: list[int]) -> Callable[[Any], tuple[Any, ...]]:
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))  # one index would give no tuple


class Plans:
    """`variant` is whatever else tells calls apart."""

    def __init__(self) -> None:
        self._by_signature: dict[Any, Implementation] = {}
        self._shortcuts: dict[Any, list[tuple[Any, ...]]] = {}

    def __len__(self) -> int:
        return len(self._by_signature)

    def clear(self) -> None:
        self._by_signature.clear()
        self._shortcuts.clear()

    def find(self, variant: Any, call: Any) -> Implementation | None:
        try:
            hint = (variant, call[0].shape, torch.is_grad_enabled())
            for matches, tensors, others, values, plan in self._shortcuts.get(hint, ()):
                if matches(*tensors(call)) and others(call) == values:
                    return plan
            plan = self._by_signature.get((variant, _signature(call)))
        except (AttributeError, TypeError, ValueError, RuntimeError):  # an argument that the checks will name
            return None
        if plan is not None:  # so only a call that comes again pays for this
            self._add_shortcut(self._shortcuts.setdefault(hint, []), call, plan)
        return plan

    def get(self, variant: Any, call: Any, make: Callable[[], Implementation]) -> Implementation:
        plan = self.find(variant, call)
        if plan is None:
            if len(self) >= _MAX_PLANS:
                self.clear()
            plan = self._by_signature[variant, _signature(call)] = make()
        return plan

    @staticmethod
    def _add_shortcut(shortcuts: list[tuple[Any, ...]], call: Any, plan: Implementation) -> None:
        """Dynamo's guards compare tensors' facts in a sixth of the time that Python needs to collect them."""
        if TensorGuards is None or len(shortcuts) >= _MAX_SHORTCUTS:
            return
        places = [i for i, a in enumerate(call) if holds_values(a)]
        if len({id(call[i]) for i in places}) < len(places):  # guards refuse a tensor that stands twice
            return
        tensors, others = _getter(places), _getter([i for i in range(len(call)) if i not in places])
        sizes, strides = [list(t.shape) for t in tensors(call)], [list(t.stride()) for t in tensors(call)]
        guards = TensorGuards(*tensors(call), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        shortcuts.append((guards.check, tensors, others, others(call), plan))


def by_key(key_of: Callable[[Any], Any], make: Callable[[Any, Any], Implementation]) -> Implementation:
    """Return a plan for calls that also differ in what `Plans` does not see, such as their operands' alignment.

    `key_of(call)` tells them apart, and has few values. `make(call, key)` plans the first call with each.
    """
    plans: dict[Any, Implementation] = {}

    def run(call: Any) -> list[Tensor]:
        key = key_of(call)
        if key not in plans:
            plans[key] = make(call, key)
        return plans[key](call)

    return run
