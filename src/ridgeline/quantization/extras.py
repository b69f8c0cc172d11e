"""Import transformers, which is optional."""

from __future__ import annotations

from typing import Any

from ridgeline.integrations import versions
from ridgeline.io.extras import require


def require_transformers(submodule: str | None = None) -> Any:
    if reason := versions.why_too_old(transformers := require("transformers")):
        raise ImportError(f"Ridgeline {reason}")
    return transformers if submodule is None else require(f"transformers.{submodule}")
