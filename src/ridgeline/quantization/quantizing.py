"""Quantise a model's linear layers in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.integrations.patching import Report, innermost_forward, named_modules
from ridgeline.nn.nvfp4 import NVFP4Linear, convert, require_finite
from ridgeline.ops.hadamard.api import hadamard
from ridgeline.ops.hadamard.checks import as_size
from ridgeline.ops.hadamard.matrices import LARGEST_SIZE
from ridgeline.ops.nvfp4 import api
from ridgeline.ops.nvfp4.calls import BLOCK
from ridgeline.quantization import groups, saving
from ridgeline.quantization.selection import Selection

_QUANTISED = "NVFP4 linear layer"


def checked_rotation(name: str, rotation: int | None) -> int | None:
    """Checkpoints know Hadamard's matrix by name only for powers of two."""
    if (rotation := as_size(name, rotation)) is not None and rotation & rotation - 1:
        raise ValueError(f"{name} is {rotation}, expected a power of two")
    return rotation


def _described(layer: Any) -> str:
    return _QUANTISED if layer.rotation is None else f"{_QUANTISED}, rotated in blocks of {layer.rotation}"


def _block(dense: Tensor, rotation: int | None) -> int | None:
    return None if rotation is None else math.gcd(rotation, dense.shape[1], LARGEST_SIZE)


def _amax(dense: Tensor, rotation: int | None, device: torch.device | str | None) -> Tensor:
    """Return the largest magnitude that will be quantised, on the CPU."""
    if dense.numel() == 0:
        return torch.zeros((), device="cpu")
    if rotation is not None:
        with torch.autocast(torch.device(dense.device if device is None else device).type, enabled=False):
            dense = hadamard(dense.to(device).float(), block_size=_block(dense, rotation))
    return torch.stack(dense.aminmax()).abs().max().float().cpu()


def _shared_scale(layers: list[Any], search: bool, rotation: int | None, device: Any) -> Tensor:
    """Return the global scale that `quantize` would choose for the layers' weights as one matrix."""
    amax = torch.stack([_amax(layer.weight.detach(), rotation, device) for layer in layers]).max()
    return api.quantize(amax.repeat(BLOCK), search=search).global_scale


def quantize_model(
    model: nn.Module,
    *,
    search: bool = True,
    skip: Iterable[str] = (),
    device: torch.device | str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    rotation: int | None = None,
    share_scales: bool = True,
) -> Report:
    """Turn a model's `nn.Linear` layers into `NVFP4Linear`, in place, and report what was left dense and why.

    That is the output head, embeddings, `dt_proj`, and whatever else cannot or should not be quantised. If a weight
    holds a NaN or an infinity, `ValueError` names it and nothing is changed. A transformers model's
    `save_pretrained` then writes what `save_model` does.

    Args:
        search: Choose block scales by least squares; see `quantize`.
        skip: Further layers to leave dense, by whole components of their names: `"down_proj"`, `"layers.0"`, `"*_b"`.
        device: Where to compute. Each layer goes there for a moment, and stays where it was.
        progress: Called with each layer's name, the number of layers done, and their total.
        rotation: A power of two. Each layer's input and weights are rotated in Hadamard blocks of that size, or of
            the largest power of two that divides its width. Measure the model's output first: it can get worse.
        share_scales: Give q, k and v one global scale, and gate and up another. Servers that join them need that.
    """
    rotation = checked_rotation("rotation", rotation)
    modules, report = dict(named_modules(model)), Report()
    selection, chosen = Selection(modules, skip), {}
    for name, module in modules.items():
        if isinstance(module, NVFP4Linear):
            report.replaced[name] = _described(module)
        elif isinstance(module, nn.Linear) or any(p.dim() > 1 for p in module.parameters(recurse=False)):
            if reason := selection.why_dense(name, module):
                report.left[name] = reason
            else:
                require_finite(f"{name}.weight".lstrip("."), module.get_parameter("weight"))
                chosen[name] = module

    shared: dict[str, Tensor] = {}
    for group in groups.joined(chosen) if share_scales else ():
        shared |= dict.fromkeys(group, _shared_scale([chosen[name] for name in group], search, rotation, device))

    for done, (name, module) in enumerate(chosen.items()):
        if progress is not None:
            progress(name, done, len(chosen))
        dense, (slot, _) = module.get_parameter("weight").detach(), innermost_forward(module)
        block, place = _block(dense, rotation), dense.device if device is None else device
        scale = shared[name].to(place) if name in shared else None
        weight = api.quantize(dense.to(place), search=search, global_scale=scale, rotation=block).to(dense.device)
        # Checkpoints store the reciprocal. This moves the scale by at most a rounding, to one that survives that.
        weight.global_scale = weight.global_scale.reciprocal().reciprocal()
        convert(module, weight, block)
        if slot in vars(module):
            vars(module)[slot] = MethodType(NVFP4Linear.forward, module)
        report.replaced[name] = _described(module)
    saving.take_over_saving(modules[""])
    return report
