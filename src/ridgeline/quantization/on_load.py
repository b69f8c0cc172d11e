"""`NVFP4Config`, with which transformers' `from_pretrained` quantises each layer as it reads it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ridgeline.quantization.extras import require_transformers
from ridgeline.quantization.rounding import checked_rotation

METHOD = "ridgeline-nvfp4"  # transformers has taken "nvfp4"


class Refusal(ValueError):
    """Our own objection to a checkpoint or an option, as against an error of transformers'."""


@dataclass(kw_only=True)
class NVFP4Config:
    """A `quantization_config` for `from_pretrained`. The dense model then never has to fit in memory.

    The result is that of `quantize_model` without calibration, whose options these are. `device` is where to compute:
    by default where the `device_map` puts each layer, or for layers on the host its first GPU.
    """

    search: bool = True
    skip: Iterable[str] = ()
    rotation: int | None = None
    share_scales: bool = True
    towers: bool = False
    device: str | None = None

    progress: Callable[[str, int, int], None] | None = None

    quant_method = METHOD

    def __post_init__(self) -> None:
        self.rotation = checked_rotation("rotation", self.rotation)
        self.skip = [self.skip] if isinstance(self.skip, str) else list(self.skip)
        self.device = None if self.device is None else str(self.device)
        require_transformers()
        importlib.import_module("ridgeline.quantization.hf_quantizer")  # which registers itself

    def __deepcopy__(self, _memo: Any) -> NVFP4Config:
        """transformers copies it, and what reports progress must stay the same object."""
        return replace(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"progress": None}

    def to_dict(self) -> dict[str, Any]:
        """Return what transformers shows in the model's config."""
        return {"quant_method": METHOD} | {name: value for name, value in vars(self).items() if name != "progress"}
