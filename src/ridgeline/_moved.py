"""Keep the modules that defined a release's public functions importable, since pickles name a function by those."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

_MOVED = {
    "distributed.ops": "distributed.api",
    "hadamards.ops": "ops.hadamard.api",
    "hyena.ops": "ops.hyena.api",
    "integrations.nvfp4.loading": "quantization.loading",
    "integrations.nvfp4.quantizing": "quantization.quantizing",
    "integrations.nvfp4.saving": "quantization.saving",
    "mamba.ops": "ops.mamba.api",
    "mlp.ops": "ops.mlp.api",
    "nvfp4.ops": "ops.nvfp4.api",
    "nvfp4.swizzle": "ops.nvfp4.swizzle",
}


def install() -> None:
    for old, new in _MOVED.items():
        # Python imports the parent first. It is empty, or a family's other modules could be imported a second time.
        parent = f"ridgeline.{old.rpartition('.')[0]}"
        sys.modules.setdefault(parent, ModuleType(parent))
        sys.modules[f"ridgeline.{old}"] = importlib.import_module(f"ridgeline.{new}")
