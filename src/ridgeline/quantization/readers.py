"""Tell which other programs would refuse or misread a model's checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from ridgeline.integrations.nvfp4 import rotations
from ridgeline.nn.experts import NVFP4Experts
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.quantization import groups


class CheckpointWarning(UserWarning):
    """A checkpoint is sound, but a program other than Ridgeline would refuse or misread it."""


def _is_rotated(module: nn.Module) -> bool:
    return (isinstance(module, NVFP4Linear) and module.rotation is not None) or bool(rotations.attached(module))


def _needs_dense_weights(skeleton: Any, quantised: list[str]) -> bool:
    """Do to `skeleton` what transformers does to a model that it loads: initialise it without its 4-bit weights."""
    for module in skeleton.modules():
        module._is_hf_initialized = False
    for layer in {skeleton.get_submodule(name) for name in quantised}:
        del layer.weight
    try:
        skeleton.initialize_weights()
    except (AttributeError, RuntimeError) as error:  # the latter from an initialiser that cannot run on meta tensors
        return isinstance(error, AttributeError)
    return False


def _in_transformers(model: nn.Module, skeleton: Any, quantised: list[str]) -> Iterator[str]:
    kind = type(model).__name__
    if _needs_dense_weights(skeleton, quantised):
        yield f"transformers cannot load this checkpoint, since it reads dense weights to initialise a {kind}"
    elif any(type(module) is NVFP4Experts for module in model.modules()):  # it builds Llama 4's as linear layers
        yield "transformers loads 4-bit experts without their global scales, and will give wrong results"
    if any(map(_is_rotated, model.modules())):
        yield "transformers ignores this checkpoint's rotations, and will give wrong results without a warning"


def _in_vllm(linear: dict[str, Any], quantised: list[str]) -> Iterator[str]:
    partial, unshared, is_quantised = [], [], set(quantised).__contains__
    for group in groups.joined(linear):
        if all(map(is_quantised, group)):
            if len({linear[name].global_scale.flatten()[0].item() for name in group}) > 1:
                unshared.append(group)
        elif any(map(is_quantised, group)):
            partial.append(group)
    if unshared:
        yield f"vLLM will give wrong results: it keeps one global scale for {', '.join(unshared[0])}, and theirs differ"
    if partial:
        yield f"vLLM will refuse this checkpoint: it joins {', '.join(partial[0])}, and only some are quantised"
    rotated = {name: layer for name, layer in linear.items() if _is_rotated(layer)}
    if biased := [name for name, layer in rotated.items() if layer.bias is not None]:
        yield f"vLLM will refuse this checkpoint, since {biased[0]} is rotated and has a bias"
    elif rotated:
        yield "vLLM will refuse this checkpoint's rotations under tensor parallelism"


def problems(model: nn.Module, skeleton: Any) -> list[str]:
    """Return a sentence for each. `skeleton` is the dense model on the meta device, and is used up."""
    linear = {name: m for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, nn.Linear)}
    quantised = [name for name, layer in linear.items() if isinstance(layer, NVFP4Linear)]
    found = [*_in_transformers(model, skeleton, quantised), *_in_vllm(linear, quantised)]
    return [f"{problem}. ridgeline.nvfp4.load_model reads it exactly." for problem in found]
