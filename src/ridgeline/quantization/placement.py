"""Spread a quantised transformers model over devices, by Hugging Face's accelerate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ridgeline.io.extras import require

DeviceMap = Mapping[str, int | str | torch.device]
_STRATEGIES = ("auto", "balanced", "sequential")


def refuse_disk(device_map: DeviceMap) -> None:
    if on_disk := [name for name, place in device_map.items() if place == "disk"]:
        raise ValueError(
            f"the device_map puts {on_disk[0] or 'the model'} on the disk, and 4-bit weights need a GPU's memory or "
            "the host's"
        )


def resolve(model: Any, device_map: Any, max_memory: Mapping[Any, int | str] | None) -> DeviceMap:
    """Return a device for each part of the model, whose tensors already have their final sizes."""
    if not isinstance(device_map, Mapping) and device_map in _STRATEGIES:
        accelerate, unsplit = require("accelerate"), list(model._no_split_modules or ())
        limits = {"max_memory": max_memory and dict(max_memory), "no_split_module_classes": unsplit}
        if device_map != "sequential":
            limits["max_memory"] = accelerate.utils.get_balanced_memory(model, **limits)
        device_map = accelerate.infer_auto_device_map(model, **limits, offload_buffers=True)
    elif max_memory is not None:
        raise ValueError(f"max_memory needs a device_map that is one of {', '.join(map(repr, _STRATEGIES))}")
    found = dict(device_map) if isinstance(device_map, Mapping) else {"": device_map}
    refuse_disk(found)
    return found


def device_of(name: str, device_map: DeviceMap) -> torch.device:
    """Return the device of a module or a tensor."""
    owner = name
    while owner and owner not in device_map:
        owner = owner.rpartition(".")[0]
    if owner not in device_map:
        raise ValueError(f"the device_map gives {name} no device")
    return torch.device(device_map[owner])


def dispatch(model: Any, device_map: DeviceMap) -> None:
    """What lies on the host beside a GPU goes to that for each call. The 4-bit weights are buffers, and go too."""
    if len({torch.device(place) for place in device_map.values()}) == 1:
        model.to(torch.device(next(iter(device_map.values()))))
        return
    skipped = model._skip_keys_device_placement
    require("accelerate").dispatch_model(model, dict(device_map), offload_buffers=True, skip_keys=skipped)
