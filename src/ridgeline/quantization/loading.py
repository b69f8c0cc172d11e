"""Load compressed-tensors and ModelOpt checkpoints, keeping their weights 4-bit."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.io import checkpoints
from ridgeline.nn.nvfp4 import convert
from ridgeline.ops.nvfp4.calls import BLOCK, SCALE_DTYPE
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor, as_bytes
from ridgeline.quantization import extra_content, saving, schemes, skeleton, transforms
from ridgeline.quantization.extras import require_transformers
from ridgeline.quantization.selection import is_read_by_parent
from ridgeline.runtime import checks

# Activations and the attention cache stay in full precision, so their scales are not needed.
_UNUSED = r"\.((in|out)put(_global)?_scale|(input|weight)_zero_point|[qkv]_scale|weight_shape|rotary_emb\.inv_freq)$"


def _empty_model(folder: Path, dtype: torch.dtype | None) -> Any:
    transformers, stored = require_transformers(), checkpoints.read_json(folder / checkpoints.CONFIG)
    if (model_type := stored.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{folder / checkpoints.CONFIG} has the model_type {model_type!r}, which transformers does not know"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_pretrained(folder)
    for key in schemes.SCHEME_KEYS:  # or transformers would take the model for one that it had quantised
        vars(config).pop(key, None)
    vars(config).pop(extra_content.KEY, None)
    config.dtype = dtype or config.dtype
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{folder / checkpoints.CONFIG} names no architecture that transformers has")
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return skeleton.build(kind, config)


def _renamed(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Give tensors the names that this version of transformers has for them."""
    renaming = require_transformers("core_model_loading").WeightRenaming
    rules = require_transformers("conversion_mapping").get_model_conversion_mapping(model)
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}

    def rename(key: str) -> str:
        if modules.isdisjoint((key.rpartition(".")[0], transforms.owner(key))):
            for rule in rules:
                key = rule.rename_source_key(key)[0] if isinstance(rule, renaming) else key
        return key

    return {rename(key): tensor for key, tensor in tensors.items()}


def _take(tensors: dict[str, Tensor], key: str) -> Tensor:
    if key not in tensors:
        raise ValueError(f"{key} is missing")
    return tensors.pop(key)


def _take_weight(tensors: dict[str, Tensor], name: str, layer: nn.Linear, layout: schemes.Layout) -> NVFP4Tensor:
    keys = [f"{name}.{part}" for part in (layout.codes, layout.scales, layout.global_scale)]
    codes, scales, global_scale = (as_bytes(_take(tensors, key)) for key in keys)
    outputs, width = layer.out_features, layer.in_features
    if width % BLOCK:
        raise ValueError(f"{keys[0]} belongs to a layer with {width} inputs, expected a multiple of {BLOCK}")
    for key, part, dtype, values in ((keys[0], codes, torch.uint8, 2), (keys[1], scales, SCALE_DTYPE, BLOCK)):
        checks.shape(key, part, (outputs, width // values), f"(N, K/{values})")
        if part.dtype not in (dtype, torch.uint8):
            raise ValueError(f"{key} has dtype {part.dtype}, expected {dtype}")
    if global_scale.numel() != 1:
        checks.shape(keys[2], global_scale.squeeze(-1), (outputs,), "one value, or (N,)")
    schemes.check_scales(name, layout, codes, scales, global_scale)
    return NVFP4Tensor(codes, scales, global_scale.float().reciprocal() if layout.divides else global_scale.float())


def _take_quantised(model: Any, tensors: dict[str, Tensor], layout: schemes.Layout) -> dict[nn.Linear, NVFP4Tensor]:
    modules, weights = dict(model.named_modules(remove_duplicate=False)), {}
    for key in [key for key, tensor in tensors.items() if key.endswith(f".{layout.codes}")]:
        name = key.rpartition(".")[0]
        if layout.codes == "weight" and as_bytes(tensors[key]).dtype != torch.uint8:
            continue
        if not isinstance(layer := modules.get(name), nn.Linear):
            raise ValueError(f"{key} is quantised, and {type(model).__name__} has no linear layer {name}")
        weight = _take_weight(tensors, name, layer, layout)
        if type(layer) is not nn.Linear or is_read_by_parent(name, modules.get(name.rpartition(".")[0])):
            tensors[f"{name}.weight"] = weight.dequantize(layer.weight.dtype)
        else:
            weights[layer] = weight
    return weights


def _take_dense(model: Any, tensors: dict[str, Tensor], quantised: dict[nn.Linear, NVFP4Tensor]) -> dict[str, Tensor]:
    """Return the rest of the `state_dict`. Tied tensors need only one of their names."""
    expected = {
        key: tensor
        for key, tensor in model.state_dict(keep_vars=True).items()
        if not (key.endswith(".weight") and model.get_submodule(key.rpartition(".")[0]) in quantised)
    }
    stored = {id(tensor): tensors[key] for key, tensor in reversed(expected.items()) if key in tensors}
    found = {}
    for key, tensor in expected.items():
        found[key] = stored[id(tensor)] if key not in tensors and id(tensor) in stored else _take(tensors, key)
        checks.shape(key, found[key], tensor.shape, "the model's")
        if tensor.is_floating_point() and found[key].dtype not in checks.FLOATS:
            raise ValueError(f"{key} has dtype {found[key].dtype}, expected a dense or an NVFP4 weight")
    ignored = [_UNUSED, *(model._keys_to_ignore_on_load_unexpected or ())]
    if strays := sorted(key for key in tensors if not any(re.search(pattern, key) for pattern in ignored)):
        raise ValueError(f"{strays[0]} has no place in {type(model).__name__} with NVFP4 weights")
    return found


def _assign(model: Any, dense: dict[str, Tensor], device: torch.device, dtype: torch.dtype | None) -> None:
    placed: dict[int, Tensor] = {}  # so that what is tied stays tied
    stays_single = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for key, stored in dense.items():
        owner, _, name = key.rpartition(".")
        old = getattr(model.get_submodule(owner), name)
        if id(stored) not in placed:
            is_cast = dtype is not None and old.is_floating_point() and not any(part in key for part in stays_single)
            new = stored.to(device, old.dtype if is_cast else None, copy=True)
            placed[id(stored)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        setattr(model.get_submodule(owner), name, placed[id(stored)])


def load_model(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Any:
    """Return the transformers model of a compressed-tensors or ModelOpt NVFP4 checkpoint, in evaluation mode.

    Its quantised layers are `NVFP4Linear`, and stay 4-bit. Its run-time rotations are applied. Only safetensors files
    are read, and no code of the checkpoint's is run. What is damaged or unsupported raises `ValueError`, or `OSError`
    for a missing file.

    Args:
        source: A folder, or a name on the Hugging Face Hub.
        device: Where the model is put.
        dtype: Of the weights that are not quantised, and so of the activations. By default, as stored.
        revision: A branch, tag or commit on the Hub.
    """
    if dtype is not None:
        checks.float_dtype("dtype", dtype)
    device, folder = torch.device(device), checkpoints.locate(source, revision)
    (layout, rules), stored = schemes.read(folder), checkpoints.map_tensors(folder)
    model = _empty_model(folder, dtype)
    unused = set(extra_content.read_listing(folder).unused_tensors)
    tensors = _renamed({key: tensor for key, tensor in stored.items() if key not in unused}, model)
    try:
        rotations = transforms.take(rules, model, tensors)
        quantised = _take_quantised(model, tensors, layout)
        dense = _take_dense(model, tensors, quantised)
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None

    for layer, weight in quantised.items():  # copies, so that the model outlives the files
        convert(layer, NVFP4Tensor(*(part.to(device, copy=True) for part in vars(weight).values())))
    _assign(model, dense, device, dtype)
    transforms.apply(rotations, model)
    model.config.name_or_path = model.name_or_path = os.fspath(source)
    if model.can_generate() and (folder / checkpoints.GENERATION_CONFIG).exists():
        model.generation_config = require_transformers().GenerationConfig.from_pretrained(folder)
    saving.take_over_saving(model)
    return model.to(device).eval()
