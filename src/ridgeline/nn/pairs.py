"""Lay two linear layers' weights side by side, so that cuBLAS can take both in one GEMM.

The parameters stay the same objects, so optimisers and hooks do not notice.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.nn.layers import is_plain


def _is_movable(weight: Any) -> bool:
    """It must be all of its storage, or it is part of another's buffer, and no other process may be mapping it."""
    if type(weight) is not nn.Parameter or weight.device.type not in ("cpu", "cuda"):
        return False
    shared = weight.is_cpu and weight.is_shared()
    return not shared and weight.is_contiguous() and weight.untyped_storage().nbytes() == weight.nbytes


def _is_half(weight: Any) -> bool:
    if not is_plain(weight) or weight.device.type not in ("cpu", "cuda"):
        return False
    return weight.is_contiguous() and weight.untyped_storage().nbytes() == 2 * weight.nbytes


def narrow_storage(layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Give a `state_dict` the same memory as a storage of its own, since safetensors refuses part of one.

    Pickled models name this function, so it may not move.
    """
    weight = state.get(key := f"{prefix}weight")
    if type(weight) is Tensor and _is_half(weight):
        start = weight.data_ptr() - weight.untyped_storage().data_ptr()
        own = weight.untyped_storage()[start : start + weight.nbytes]
        state[key] = weight.new_empty(0).set_(own, 0, weight.shape, weight.stride())


def join(gate: nn.Module, up: nn.Module) -> None:
    """Do nothing to layers that are quantised, sharded or already joined."""
    pair: Any = [layer._parameters.get("weight") if type(layer) is nn.Linear else None for layer in (gate, up)]
    if not all(map(_is_movable, pair)) or pair[0].data_ptr() == pair[1].data_ptr():
        return
    if len({(weight.shape, weight.dtype, weight.device, weight.is_inference()) for weight in pair}) > 1:
        return
    with torch.inference_mode(pair[0].is_inference()), torch.no_grad():
        try:
            both = torch.stack(pair)
        except torch.OutOfMemoryError:  # they work apart too
            return
        for layer, weight, part in zip((gate, up), pair, both, strict=True):
            weight.data = part
            if narrow_storage not in layer._state_dict_hooks.values():
                layer.register_state_dict_post_hook(narrow_storage)


def separate(module: nn.Module) -> None:
    """Undo `join` for every layer in `module`."""
    for layer in module.modules():
        for key in [key for key, hook in layer._state_dict_hooks.items() if hook is narrow_storage]:
            weight: Any = layer._parameters.get("weight")
            if _is_half(weight):
                with torch.inference_mode(weight.is_inference()):
                    weight.data = weight.data.clone()
            del layer._state_dict_hooks[key]
