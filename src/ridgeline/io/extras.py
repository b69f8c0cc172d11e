"""Import the optional packages that checkpoints need."""

from __future__ import annotations

import importlib
from typing import Any


def require(name: str, extra: str = "transformers") -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {error.name}; install Ridgeline with its {extra} extra") from error
