"""What an integration says of a module."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

# A description and a new forward, or the reason for leaving the module alone and None.
PatchDecision = tuple[str, Callable[..., Any] | None]


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def own_class_name(module: nn.Module) -> str:
    """Name a module's class, or the one that it had before FSDP2 put a subclass in its place."""
    *mixins, base = type(module).__bases__
    return class_name(base if [cls.__name__ for cls in mixins] == ["FSDPModule"] else type(module))


def known_base(module: nn.Module, names: Collection[str]) -> bool:
    return any(class_name(cls) in names for cls in type(module).__mro__)
