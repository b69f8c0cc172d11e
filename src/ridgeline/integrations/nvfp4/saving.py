"""Write a quantised model as a compressed-tensors checkpoint."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ridgeline.integrations.nvfp4 import files, schemes, skeleton, transforms
from ridgeline.integrations.nvfp4.extras import require
from ridgeline.integrations.nvfp4.rotations import StoredRotation
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.nvfp4.calls import SCALE_DTYPE
from ridgeline.runtime.checks import integer

_SHARD_BYTES = 4 * 10**9


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Return the `state_dict` without the rotations, which a checkpoint stores in another form."""
    rotations = {name for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, StoredRotation)}
    return {key: t for key, t in model.state_dict(keep_vars=True).items() if key.rpartition(".")[0] not in rotations}


def _check_structure(model: Any, layers: dict[str, NVFP4Linear]) -> None:
    """Refuse a model that its own configuration would not build again, since it could not be loaded."""
    found: dict[str, Any] = {key: tensor.shape for key, tensor in _state(model).items()}
    for name, layer in layers.items():
        found |= {f"{name}.weight": layer.weight.shape} | {f"{name}.{part}": None for part, _ in layer.named_buffers()}
    expected = {key: tensor.shape for key, tensor in skeleton.build(type(model), model.config).state_dict().items()}
    if strays := sorted(key for key in found | expected if found.get(key) != expected.get(key)):
        raise ValueError(
            f"the model differs from its config at {strays[0]}; remove adapters and wrappers before saving"
        )


def _without_repeats(model: nn.Module) -> dict[str, Tensor]:
    """Return the `state_dict`, with each tied tensor under its first name only."""
    first = {id(tensor): (key, tensor) for key, tensor in reversed(_state(model).items())}
    return dict(reversed(first.values()))


def _tensors(model: nn.Module, layers: dict[str, NVFP4Linear]) -> dict[str, Tensor]:
    tensors, layout = _without_repeats(model), schemes.COMPRESSED_TENSORS
    if offloaded := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"{offloaded[0]} is not in memory; an offloaded model cannot be saved")
    for name, layer in layers.items():
        for part, _ in layer.named_buffers():
            tensors.pop(f"{name}.{part}", None)
        multipliers = layer.global_scale.cpu().unique()
        if len(multipliers) != 1:
            raise ValueError(f"{name} has a global scale for each row, and compressed-tensors stores only one")
        divisor = multipliers.reciprocal()
        schemes.check_scales(name, layout, layer.scales, divisor)
        tensors[f"{name}.{layout.codes}"] = layer.codes
        tensors[f"{name}.{layout.scales}"] = layer.scales.view(SCALE_DTYPE)
        tensors[f"{name}.{layout.global_scale}"] = divisor
    return tensors


def save_model(
    model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None, max_shard_bytes: int = _SHARD_BYTES
) -> None:
    """Write a quantised transformers model as a compressed-tensors checkpoint.

    It replaces a checkpoint in `folder` only once it is whole, and leaves other files there alone.

    Args:
        tokenizer: Is saved with it.
        max_shard_bytes: A larger model is split over several files.
    """
    if not isinstance(model, require("transformers").PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}; others have their state_dict")
    source: Any = model
    max_shard_bytes = integer("max_shard_bytes", max_shard_bytes, 1)
    linear = {name: m for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, nn.Linear)}
    layers = {name: module for name, module in linear.items() if isinstance(module, NVFP4Linear)}
    if not layers:
        raise ValueError("the model has no NVFP4Linear layer; call quantize_model first")
    _check_structure(model, layers)
    tensors = _tensors(model, layers)
    transform_config, matrices = transforms.describe(model)

    config = copy.deepcopy(source.config)
    config.architectures, config.dtype = [type(model).__name__], source.dtype
    config.quantization_config = schemes.describe([name for name in linear if name not in layers], transform_config)
    with files.replacing(Path(folder)) as new:
        config.save_pretrained(new)
        if source.can_generate():
            source.generation_config.to_json_file(new / "generation_config.json")  # save_pretrained refuses some
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
        files.write_tensors(dict(sorted((tensors | matrices).items())), new, max_shard_bytes)
