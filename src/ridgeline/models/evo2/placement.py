"""Where a model's tensors go as they are loaded, and in which form."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.models.evo2 import compression
from ridgeline.models.evo2.config import Config
from ridgeline.models.evo2.fp8 import require_hardware
from ridgeline.models.evo2.model import require_range
from ridgeline.runtime import device as devices

Devices = torch.device | str | Sequence[torch.device | str] | None
FLOAT32 = ("filter.log_poles", "filter.residues", "rotary_emb.inv_freq", "projections.scales")


class Placement(NamedTuple):
    devices: list[torch.device]  # each has an equal share of the blocks, in order. The first also has the rest.
    dtype: torch.dtype
    weights: str | None

    def device_of(self, name: str, config: Config) -> torch.device:
        block = re.match(r"blocks\.(\d+)\.", name)
        return self.devices[int(block[1]) * len(self.devices) // len(config.layers) if block else 0]

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32) if name.endswith(FLOAT32) else self.dtype

    def held(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Return what the model holds in place of one dense tensor, so that the dense model never has to fit."""
        tensor = tensor.to(self.dtype_of(name))
        if self.weights is None or not compression.is_compressed(name):
            return {name: tensor}
        layer = name.removesuffix("weight")
        return {layer + part: x for part, x in compression.compress(tensor, self.weights).items()}


def choose(device: Devices, dtype: torch.dtype | None, fp8: str, weights: str | None) -> Placement:
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
    names = device.split(",") if isinstance(device, str) else device if isinstance(device, Sequence) else [device]
    if not (found := [devices.usable(name.strip() if isinstance(name, str) else name) for name in names]):
        raise ValueError("device is empty, expected one or more")
    dtype = (torch.float32 if found[0].type == "cpu" else torch.bfloat16) if dtype is None else dtype
    require_range(dtype)
    if fp8 not in ("auto", "all"):
        raise ValueError(f"fp8 is {fp8!r}, expected 'auto' or 'all'")
    if weights not in (None, *compression.LAYERS):
        raise ValueError(f"weights is {weights!r}, expected 'fp8', 'nvfp4' or None")
    if fp8 == "all":
        if weights == "nvfp4":
            raise ValueError("fp8='all' multiplies 8-bit weights, so it cannot go with weights='nvfp4'")
        for each in found:
            require_hardware(each, dtype)
    return Placement(found, dtype, "fp8" if fp8 == "all" else weights)
