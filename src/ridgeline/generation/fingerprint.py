"""Describe all of a model that a CUDA graph would freeze: its modules, their settings and where their tensors lie."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

_BOOKKEEPING = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers"}
_SCALARS = {bool, int, float, str, type(None)}
_DEPTH = 3  # of containers, which may hold themselves


def _facts(value: Any, depth: int = _DEPTH) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) in (Tensor, nn.Parameter) and not value.is_sparse:
        return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device
    if depth and isinstance(value, dict):
        return [(_facts(key, 0), _facts(item, depth - 1)) for key, item in value.items()] if value else None
    if depth and isinstance(value, (list, tuple, set)):
        return [_facts(item, depth - 1) for item in value]
    return id(value)


def fingerprint(model: nn.Module) -> list[Any]:
    """Values are no part of it, since a replay reads them anew."""
    return [
        (id(module), type(module), [_facts(value) for name, value in vars(module).items() if name not in _BOOKKEEPING])
        for module in model.modules()
    ]
