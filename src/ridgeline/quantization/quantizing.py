"""Quantise a model's linear layers and experts in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.integrations import experts
from ridgeline.integrations.patching import Report, named_modules
from ridgeline.nn.nvfp4 import convert, require_finite
from ridgeline.quantization import groups, saving, selection
from ridgeline.quantization.calibration import Calibration, as_batches
from ridgeline.quantization.moments import ExpertMoments, LinearMoments
from ridgeline.quantization.rounding import Rounding, checked_rotation

METHODS = ("weighted", "gptq")
_EXPERT_INPUT_VALUES = 2**28  # a guess, since it depends on the batches


def checked_method(method: str | None, is_calibrated: bool, search: bool) -> str | None:
    if method is not None and method not in METHODS:
        raise ValueError(f"method is {method!r}, expected {' or '.join(map(repr, METHODS))}")
    if method is not None and not is_calibrated:
        raise ValueError(f"the method {method!r} needs calibration data")
    if method == "weighted" and not search:
        raise ValueError("the method 'weighted' is a search for scales, so the search cannot be turned off")
    return method or ("gptq" if is_calibrated else None)


def _observed(
    model: nn.Module, layers: Iterable[nn.Module], batches: list[Any], full: bool, rounding: Rounding
) -> Iterator[tuple[nn.Module, Any]]:
    """Yield each layer with its moments, or with None if no batch reached it."""

    def observe(layer: nn.Module) -> Any:
        return LinearMoments(full, rounding.rotated) if isinstance(layer, nn.Linear) else ExpertMoments(layer, full)

    power = 2 if full else 1
    sizes = {each: each.in_features**power if isinstance(each, nn.Linear) else _EXPERT_INPUT_VALUES for each in layers}
    for window in Calibration(model, batches, rounding.device).windows(sizes, observe):
        for layer in list(window):
            yield layer, (moments if (moments := window.pop(layer)).count else None)


def _convert(module: Any, rounding: Rounding, shared: Tensor | None, moments: Any) -> None:
    if isinstance(module, nn.Linear):
        weight = rounding.layer(module.weight, shared, moments and moments.take)
        return convert(module, weight, rounding.block(module.in_features))
    first = experts.matrices(module)
    down = {"down": first.pop("down")}
    found = rounding.experts(first, moments and partial(moments.of, is_down=False))
    return experts.convert(module, found | rounding.experts(down, moments and partial(moments.of, is_down=True)))


def quantize_model(
    model: nn.Module,
    *,
    search: bool = True,
    skip: Iterable[str] = (),
    device: torch.device | str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    rotation: int | None = None,
    share_scales: bool = True,
    calibration: Iterable[Any] | None = None,
    method: str | None = None,
    towers: bool = False,
) -> Report:
    """Turn a model's `nn.Linear` layers and stacked experts into 4 bits, in place. Report what was left dense and why.

    That is the output head, embeddings, routers, and whatever else cannot or should not be quantised. If a weight
    holds a NaN or an infinity, `ValueError` names it and nothing is changed. A transformers model's
    `save_pretrained` then writes what `save_model` does.

    Args:
        search: Choose block scales by least squares; see `quantize`.
        skip: Further layers to leave dense, by whole components of their names: `"down_proj"`, `"layers.0"`, `"*_b"`.
        device: Where to compute. Each layer goes there for a moment, and stays where it was.
        progress: Called with each layer's name, the number of layers done, and their total.
        rotation: A power of two. Each linear layer's input and weights are rotated in Hadamard blocks of that size,
            or of the largest power of two that divides its width. It made quality worse in every trial.
        share_scales: Give q, k and v one global scale, and gate and up another. Servers that join them need that.
        calibration: Batches of typical input. Each is a tensor, a tuple of the model's arguments, or a mapping of its
            keywords, whose `attention_mask` is honoured.
        method: With `calibration`: `"weighted"` weighs the search by the size of each input channel. `"gptq"`, the
            default, also lets each weight make up for the errors of those before it.
        towers: Also quantise the vision and audio parts of a transformers language model.
    """
    rounding = Rounding(search, checked_rotation("rotation", rotation), share_scales, device)
    method = checked_method(method, calibration is not None, search)
    batches, modules = None if calibration is None else as_batches(calibration), dict(named_modules(model))
    left = selection.Selection(modules, skip, towers).reasons()
    names = {modules[name]: name for name, reason in left.items() if reason is None}
    for module, name in names.items():
        for own, weight in module.named_parameters(recurse=False):
            if weight.dim() > 1:
                require_finite(f"{name}.{own}".lstrip("."), weight)

    shared: dict[str, Tensor] = {}
    linear = [name for module, name in names.items() if isinstance(module, nn.Linear)]
    for group in groups.joined(linear) if share_scales else ():
        shared |= dict.fromkeys(group, rounding.global_scale([modules[name].get_parameter("weight") for name in group]))

    work: Iterable[tuple[nn.Module, Any]] = ((module, None) for module in names)
    if batches is not None and names:
        work = _observed(modules[""], names, batches, method == "gptq", rounding)
    notes = {}
    try:
        for done, (module, moments) in enumerate(work):
            if progress is not None:
                progress(names[module], done, len(names))
            try:
                _convert(module, rounding, shared.get(names[module]), moments)
            except ValueError as error:
                raise ValueError(f"{names[module] or 'the layer'} cannot be quantised: {error}") from None
            if method is not None:
                notes[names[module]] = f"by {method}" if moments else "not calibrated, as no batch reached it"
    finally:
        saving.take_over_saving(modules[""])
    return selection.report(modules, left, notes)
