"""Import the optional packages that checkpoints need."""

from __future__ import annotations

import importlib
from typing import Any


def require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {error.name}; install Ridgeline with its transformers extra") from error
