"""The oldest transformers that Ridgeline works with."""

from __future__ import annotations

from types import ModuleType

_OLDEST = (5, 17)  # whose caches and loaders have been tested


def why_too_old(transformers: ModuleType) -> str | None:
    version, oldest = transformers.__version__, ".".join(map(str, _OLDEST))
    if tuple(map(int, version.split(".")[:2])) >= _OLDEST:
        return None
    return f"needs transformers {oldest} or newer, and this is {version}; run: pip install 'transformers>={oldest}'"
