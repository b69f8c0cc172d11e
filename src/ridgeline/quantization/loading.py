"""Load compressed-tensors and ModelOpt checkpoints, keeping their weights in 4 or 8 bits."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.integrations import experts
from ridgeline.io import checkpoints
from ridgeline.nn import fp8
from ridgeline.nn.nvfp4 import convert
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor
from ridgeline.quantization import extra_content, placement, saving, schemes, skeleton, stored, transforms
from ridgeline.quantization.extras import require_transformers
from ridgeline.quantization.names import EXPERT_LAYERS, Names
from ridgeline.quantization.selection import is_read_by_parent
from ridgeline.runtime import checks

# Activations and the attention cache stay in full precision, so their scales are not needed.
_UNUSED = (
    r"[._]((in|out)put(_global)?_scale|(input|weight|[qkv])_zero_point|weight_shape)$"
    r"|\.(([qkv]|kv|prob)_scale|[kv]_proj\.[kv]_bias|(input|output|[qkvp]_bmm)_quantizer\._amax|rotary_emb\.inv_freq)$"
)
_Experts = dict[str, list[NVFP4Tensor]]  # each layer's weights, an expert at a time


def _empty_model(folder: Path, dtype: torch.dtype | None) -> Any:
    transformers, settings = require_transformers(), checkpoints.read_json(folder / checkpoints.CONFIG)
    if (model_type := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{folder / checkpoints.CONFIG} has the model_type {model_type!r}, which transformers does not know"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_pretrained(folder)
    schemes.forget(config)  # or transformers would take the model for one that it had quantised
    vars(config).pop(extra_content.KEY, None)
    config.dtype = dtype or config.dtype
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{folder / checkpoints.CONFIG} names no architecture that transformers has")
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return skeleton.build(kind, config)


def _is_ignored(model: Any, key: str) -> bool:
    """Such as the layers that predict further tokens, which transformers does not build."""
    return any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def _take_experts(model: Any, tensors: dict[str, Tensor], scheme: schemes.Scheme) -> dict[str, _Experts]:
    """Those that no kernel takes are expanded, and put back among the tensors."""
    owners, found = {name.rsplit(".", 2)[0] for name in stored.quantised_layers(tensors, scheme.layout)}, {}
    for name, module in model.named_modules():
        # Llama 4's dense experts too may be stored one by one, and transformers has no rule for that.
        is_unstacked = name in owners or (experts.is_llama4(module) and f"{name}.0.down_proj.weight" in tensors)
        if not (experts.is_dense(module) and is_unstacked):
            continue
        spelling = EXPERT_LAYERS[f"{name}.0.w2.{scheme.layout.codes}" in tensors or f"{name}.0.w2.weight" in tensors]
        weights: dict[str, list[Any]] = {
            layer: [
                stored.take_weight(tensors, f"{name}.{i}.{spelling[layer]}", like.shape[1:], scheme)
                for i in range(len(like))
            ]
            for layer, like in experts.matrices(module).items()
        }
        is_nvfp4 = (
            isinstance(w, NVFP4Tensor) and w.global_scale.numel() == 1 for each in weights.values() for w in each
        )
        if (reason := experts.why_no_kernel(module) or (not all(is_nvfp4) and "they are not all NVFP4")) is False:
            found[name] = weights
            continue
        if name in owners:
            if not module.__dict__.get("is_concatenated", True) or module.__dict__.get("has_bias"):
                raise ValueError(f"{name} is quantised, and holds {reason}, which are not supported")
            warnings.warn(f"{name} is expanded to dense weights: {reason}", stacklevel=3)
        dtype = module.get_parameter("down_proj").dtype
        dense = {
            layer: torch.stack([w if isinstance(w, Tensor) else w.dequantize(dtype) for w in each])
            for layer, each in weights.items()
        }
        tensors |= {f"{name}.{own}": tensor for own, tensor in experts.joined(module, dense).items()}
    return found


def _take_layers(model: Any, tensors: dict[str, Tensor], scheme: schemes.Scheme) -> dict[str, stored.Weight]:
    modules, weights = dict(model.named_modules(remove_duplicate=False)), {}
    for name, key in stored.quantised_layers(tensors, scheme.layout).items():
        if name not in modules and _is_ignored(model, key):
            continue
        if not isinstance(layer := modules.get(name), nn.Linear):
            raise ValueError(f"{key} is quantised, and {type(model).__name__} has no linear layer {name}")
        weight: Any = stored.take_weight(tensors, name, layer.weight.shape, scheme)
        if type(layer) is not nn.Linear or is_read_by_parent(name, modules.get(name.rpartition(".")[0])):
            tensors[f"{name}.weight"] = weight.dequantize(layer.weight.dtype)
        else:
            weights[name] = weight
    return weights


def _take_dense(model: Any, tensors: dict[str, Tensor], quantised: set[nn.Module]) -> dict[str, Tensor]:
    """Return the rest of the `state_dict`. Tied tensors need only one of their names."""
    expected = {
        key: tensor
        for key, tensor in model.state_dict(keep_vars=True).items()
        if not (key.endswith((".weight", "_proj")) and model.get_submodule(key.rpartition(".")[0]) in quantised)
    }
    given = {id(tensor): tensors[key] for key, tensor in reversed(expected.items()) if key in tensors}
    found = {}
    for key, tensor in expected.items():
        found[key] = given[id(tensor)] if key not in tensors and id(tensor) in given else stored.take(tensors, key)
        checks.shape(key, found[key], tensor.shape, "the model's")
        if tensor.is_floating_point() and found[key].dtype not in checks.FLOATS:
            raise ValueError(f"{key} has dtype {found[key].dtype}, expected a dense or an NVFP4 weight")
    if strays := sorted(key for key in tensors if not (re.search(_UNUSED, key) or _is_ignored(model, key))):
        raise ValueError(f"{strays[0]} has no place in {type(model).__name__} with NVFP4 weights")
    return found


def _copied(parts: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    """So that the model outlives the files."""
    return [part.to(device, copy=True, memory_format=torch.contiguous_format) for part in parts]


def _stacked(weights: list[NVFP4Tensor], device: torch.device) -> NVFP4Tensor:
    parts = zip(*((w.codes, w.scales.view(torch.uint8), w.global_scale.view(1)) for w in weights), strict=True)
    codes, scales, global_scale = (torch.stack([each.to(device) for each in part]) for part in parts)
    return NVFP4Tensor(codes, scales, global_scale.expand(codes.shape[:2]))


def _fill(
    model: Any, quantised: Mapping[str, Any], dense: dict[str, Tensor], devices: placement.DeviceMap, casts: bool
) -> None:
    for name, weight in quantised.items():
        module, device = model.get_submodule(name), placement.device_of(name, devices)
        if isinstance(weight, dict):
            experts.convert(module, {layer: _stacked(each, device) for layer, each in weight.items()})
        elif isinstance(weight, NVFP4Tensor) and type(module) is nn.Linear:  # else it has two names, and is done
            convert(module, NVFP4Tensor(*_copied(vars(weight).values(), device)))
        elif type(module) is nn.Linear:
            codes, scales = _copied(weight[:2], device)
            fp8.convert(module, codes, scales, weight.block)
    placed: dict[int, Tensor] = {}  # so that what is tied stays tied
    stays_single = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for key, tensor in dense.items():
        owner, _, name = key.rpartition(".")
        old = getattr(model.get_submodule(owner), name)
        if id(tensor) not in placed:
            is_cast = casts and old.is_floating_point() and not any(part in key for part in stays_single)
            new = tensor.to(placement.device_of(key, devices), old.dtype if is_cast else None, copy=True)
            placed[id(tensor)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        setattr(model.get_submodule(owner), name, placed[id(tensor)])


def load_model(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    device_map: str | placement.DeviceMap | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
) -> Any:
    """Return the transformers model of a compressed-tensors or ModelOpt NVFP4 checkpoint, in evaluation mode.

    Its 4-bit layers and experts stay 4-bit, and its FP8 layers 8-bit. Its run-time rotations are applied. Only
    safetensors files are read, and no code of the checkpoint's is run. What is damaged or unsupported raises
    `ValueError`, or `OSError` for a missing file.

    Args:
        source: A folder, or a name on the Hugging Face Hub.
        device: Where the model is put.
        dtype: Of the weights that are not quantised, and so of the activations. By default, as stored.
        revision: A branch, tag or commit on the Hub.
        device_map: In place of `device`, as in transformers: `"auto"`, `"balanced"`, `"sequential"`, or a device for
            each part of the model. What does not fit the GPUs stays on the host, and is copied for each call.
        max_memory: For the first three, the most that each device may hold: `{0: "20GiB", "cpu": "60GiB"}`.
    """
    if dtype is not None:
        checks.float_dtype("dtype", dtype)
    if device_map is not None and torch.device(device).type != "cpu":
        raise ValueError(f"device is {device!r} and there is a device_map too; pass one of them")
    folder = checkpoints.locate(source, revision)
    scheme, tensors = schemes.read(folder), checkpoints.map_tensors(folder)
    model, unused = _empty_model(folder, dtype), set(extra_content.read_listing(folder).unused_tensors)
    names = Names(model)
    tensors = {names.in_model(key): tensor for key, tensor in tensors.items() if key not in unused}
    try:
        rotations = transforms.take(scheme.rotations, model, tensors)
        stored.unstack(tensors, scheme.layout)
        quantised = _take_experts(model, tensors, scheme) | _take_layers(model, tensors, scheme)
        dense = _take_dense(model, names.converted(tensors), set(map(model.get_submodule, quantised)))
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None

    sized = model
    if isinstance(device_map, str):  # which may be a strategy, and then needs to know the tensors' sizes
        _fill(sized := _empty_model(folder, dtype), quantised, dense, {"": "meta"}, dtype is not None)
    devices = placement.resolve(sized, device if device_map is None else device_map, max_memory)
    _fill(model, quantised, dense, devices, dtype is not None)
    transforms.apply(rotations, model)
    model.config.name_or_path = model.name_or_path = os.fspath(source)
    if model.can_generate() and (folder / checkpoints.GENERATION_CONFIG).exists():
        model.generation_config = require_transformers().GenerationConfig.from_pretrained(folder)
    saving.take_over_saving(model)
    placement.dispatch(model, devices)
    return model.eval()
