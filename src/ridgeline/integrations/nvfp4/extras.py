"""Import the optional packages that checkpoints need."""

from __future__ import annotations

import importlib
from typing import Any

from ridgeline.integrations import versions


def require(name: str) -> Any:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {error.name}; install Ridgeline with its transformers extra") from error
    if name == "transformers" and (reason := versions.why_too_old(module)):
        raise ImportError(f"Ridgeline {reason}")
    return module
