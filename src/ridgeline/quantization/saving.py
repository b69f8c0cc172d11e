"""Write a quantised model as a compressed-tensors checkpoint."""

from __future__ import annotations

import copy
import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.integrations import experts
from ridgeline.integrations.decisions import known_base
from ridgeline.integrations.nvfp4.rotations import StoredRotation, attached
from ridgeline.io import checkpoints
from ridgeline.nn.experts import NVFP4Experts
from ridgeline.nn.fp8 import FP8Linear
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.nn.quantized import Quantized
from ridgeline.ops.mlp.experts.calls import PARTS
from ridgeline.ops.nvfp4.calls import SCALE_DTYPE
from ridgeline.quantization import extra_content, readers, schemes, skeleton, transforms
from ridgeline.quantization.extras import require_transformers
from ridgeline.quantization.names import Names
from ridgeline.quantization.selection import PRETRAINED, is_router
from ridgeline.runtime import checks
from ridgeline.runtime.e4m3 import E4M3

_SHARD_BYTES = 4 * 10**9


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Return the `state_dict` without the rotations, which a checkpoint stores in another form."""
    rotations = {name for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, StoredRotation)}
    return {key: t for key, t in model.state_dict(keep_vars=True).items() if key.rpartition(".")[0] not in rotations}


def _check_structure(model: Any, layers: dict[str, Any], rebuilt: nn.Module) -> None:
    """Refuse a model that its own configuration would not build again, since it could not be loaded."""
    found: dict[str, Any] = {key: tensor.shape for key, tensor in _state(model).items()}
    for name, layer in layers.items():
        if isinstance(layer, NVFP4Experts):
            shapes = {own: torch.empty(layer.matrix(own).shape, device="meta") for own in layer.layers}
            dense = experts.joined(layer, shapes) if "dense_class" in vars(layer) else {}
        else:
            dense = {"weight": layer.weight}
        found |= {f"{name}.{own}": each.shape for own, each in dense.items()}
        found |= {f"{name}.{part}": None for part, _ in layer.named_buffers()}
    expected = {key: tensor.shape for key, tensor in rebuilt.state_dict().items()}
    if strays := sorted(key for key in found | expected if found.get(key) != expected.get(key)):
        raise ValueError(
            f"the model differs from its config at {strays[0]}; remove adapters and wrappers before saving"
        )


def _values(model: nn.Module, given: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """Return the `state_dict`, or `given` in its place."""
    own = _state(model)
    if given is None:
        return own
    if strays := sorted(given.keys() - model.state_dict().keys()):
        raise ValueError(f"state_dict has {strays[0]}, which the model lacks")
    by_identity = {id(tensor): given[key] for key, tensor in reversed(own.items()) if key in given}  # for tied ones
    for key, tensor in own.items():
        if id(tensor) not in by_identity:
            raise ValueError(f"state_dict lacks {key}")
        checks.shape(f"state_dict's {key}", by_identity[id(tensor)], tensor.shape, "the model's")
    return {key: by_identity[id(tensor)] for key, tensor in own.items()}


def _packed(name: str, codes: Tensor, scales: Tensor, global_scale: Tensor) -> dict[str, Tensor]:
    layout, multipliers = schemes.COMPRESSED_TENSORS, global_scale.cpu().unique()
    if len(multipliers) != 1:
        raise ValueError(f"{name} has a global scale for each row, and compressed-tensors stores only one")
    parts = codes, scales.view(SCALE_DTYPE), multipliers.reciprocal()
    schemes.check_scales(name, layout, *parts)
    return {f"{name}.{own}": part for own, part in zip(layout[:3], parts, strict=True)}


def _tensors(state: dict[str, Tensor], layers: dict[str, Any], spelling: Mapping[str, str]) -> dict[str, Tensor]:
    """Return what the files hold, with each tied tensor under its first name only, and experts one by one."""
    first = {id(tensor): (key, tensor) for key, tensor in reversed(state.items())}
    tensors = dict(reversed(first.values()))
    if offloaded := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"{offloaded[0]} is not in memory; an offloaded model cannot be saved")
    for name, layer in layers.items():
        for part, _ in layer.named_buffers():
            tensors.pop(f"{name}.{part}", None)
        if isinstance(layer, NVFP4Experts):
            for own in layer.layers:
                for i, parts in enumerate(zip(*(state[f"{name}.{own}_{part}"] for part in PARTS), strict=True)):
                    tensors |= _packed(f"{name}.{i}.{spelling[own]}", *parts)
        elif isinstance(layer, FP8Linear):
            codes, scales = state[f"{name}.codes"].view(E4M3), state[f"{name}.scales"]
            tensors |= {f"{name}.weight": codes, f"{name}.weight_scale": scales.view(len(scales), -1)}
        else:
            tensors |= _packed(name, *(state[f"{name}.{part}"] for part in PARTS))
    return tensors


def _unstacked(model: nn.Module, tensors: dict[str, Tensor], spelling: Mapping[str, str]) -> list[str]:
    """Store Llama 4's dense experts one by one too, as transformers then expects. Return their layers' names."""
    names = []
    for name, module in model.named_modules():
        if experts.is_dense(module) and experts.is_llama4(module):
            for own in experts.parameter_names(module):
                for layer, stacked in experts.split(module, own, tensors.pop(f"{name}.{own}")).items():
                    names += (own_names := [f"{name}.{i}.{spelling[layer]}" for i in range(len(stacked))])
                    tensors |= {f"{each}.weight": weight for each, weight in zip(own_names, stacked, strict=True)}
    return names


def _copy(path: Path, folder: Path) -> None:
    """Copy contents alone, since the Hub's cache holds read-only files and links to them."""
    if path.is_dir():
        (folder / path.name).mkdir()
        for child in path.iterdir():
            _copy(child, folder / path.name)
    else:
        shutil.copyfile(path, folder / path.name)


def write(
    model: Any,
    folder: Path,
    *,
    max_shard_size: int | str = _SHARD_BYTES,
    state_dict: Mapping[str, Tensor] | None = None,
    tokenizer: Any = None,
    other_files: Sequence[Path] = (),
    unused_tensors: Mapping[str, Tensor] | None = None,
    outdated: Collection[str] = (),
) -> list[str]:
    """Write the checkpoint, and return what other programs will get wrong about it.

    Args:
        other_files, unused_tensors: Are copied as they are.
        outdated: Names in `folder` to remove, beside those of its checkpoint.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if isinstance(module, Quantized)}
    if not any(isinstance(module, (NVFP4Linear, NVFP4Experts)) for module in layers.values()):
        raise ValueError("the model has no NVFP4Linear layer; call quantize_model first")
    with torch.random.fork_rng(devices=[]):  # saving must not change the course of a training run
        rebuilt = skeleton.build(type(model), model.config)
        _check_structure(model, layers, rebuilt)
        names = Names(rebuilt)
        problems = readers.problems(model, rebuilt)
    unused, spelling = dict(unused_tensors or {}), names.expert_layers()
    transform_config, matrices = transforms.describe(model)
    tensors = _tensors(_values(model, state_dict), layers, spelling)

    # Servers have a linear layer for a router, where transformers may have a class of its own.
    dense = [name for name, m in modules.items() if isinstance(m, nn.Linear) or is_router(name, modules)]
    dense = [name for name in dense if name not in layers] + _unstacked(model, tensors, spelling)
    fp8_layers = defaultdict(list)
    for name, layer in layers.items():
        if isinstance(layer, FP8Linear):
            fp8_layers[layer.block].append(name)
    if any(isinstance(layer, NVFP4Experts) for layer in layers.values()) and not transform_config:
        # Servers know experts only by their published names. A list of layers then needs both.
        published = names.as_published(tensors)
        tensors = {published[key]: tensor for key, tensor in tensors.items()}
        for listed in (dense, *fp8_layers.values()):
            others = (published.get(key := f"{name}.weight", key).removesuffix(".weight") for name in listed)
            listed[:] = dict.fromkeys([*listed, *others])
    tensors = unused | tensors | matrices
    dense += [key.removesuffix(".weight") for key, t in unused.items() if key.endswith(".weight") and t.dim() == 2]
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = schemes.describe(dense, transform_config, fp8_layers)
    vars(config).pop(extra_content.KEY, None)
    if other_files or unused:
        listing = extra_content.Listing([path.name for path in other_files], sorted(unused))
        setattr(config, extra_content.KEY, listing.as_json())
    with checkpoints.replacing(folder, outdated) as new:
        for path in other_files:
            _copy(path, new)
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
        if model.can_generate():
            model.generation_config.to_json_file(new / checkpoints.GENERATION_CONFIG)  # save_pretrained refuses some
        checkpoints.write_tensors(dict(sorted(tensors.items())), new, max_shard_size)
        config.save_pretrained(new)  # last, so that what a killed process leaves cannot be loaded
    return problems


def _warn(problems: list[str]) -> None:
    for problem in problems:
        warnings.warn(problem, readers.CheckpointWarning, stacklevel=3)


def save_model(
    model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None, max_shard_bytes: int = _SHARD_BYTES
) -> None:
    """Write a quantised transformers model as a compressed-tensors checkpoint.

    It replaces a checkpoint in `folder` only once it is whole, and leaves other files there alone. If transformers or
    vLLM would refuse or misread the result, a `CheckpointWarning` says so.

    Args:
        tokenizer: Is saved with it, in place of any tokenizer in `folder`.
        max_shard_bytes: A larger model is split over several files.
    """
    if not isinstance(model, require_transformers().PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}; others have their state_dict")
    path, size = Path(folder).expanduser(), checks.integer("max_shard_bytes", max_shard_bytes, 1)
    outdated = () if tokenizer is None else extra_content.tokenizer_files(path)
    _warn(write(model, path, max_shard_size=size, tokenizer=tokenizer, outdated=outdated))


def _is_quantised(model: nn.Module) -> bool:
    return any(isinstance(module, Quantized) for module in model.modules())


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = _SHARD_BYTES,
    variant: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Stand in for a quantised model's method. Pickled models name this function, so it may not move.

    Of transformers' further arguments, all but `distributed_checkpoint` concern only the Hub, adapters, or other names
    for the same tensors.
    """
    saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if saves_adapter or not _is_quantised(model):
        if not saves_adapter:  # an adapter has been merged into every layer
            hand_back_saving(model)
            if any(map(attached, model.modules())):
                raise ValueError(
                    "the model rotates some layers' inputs or outputs, which a dense checkpoint cannot say"
                )
        leading = (save_directory, is_main_process, state_dict, push_to_hub, max_shard_size, variant)
        return type(model).save_pretrained(model, *leading, *args, **kwargs)
    if push_to_hub:
        raise ValueError("a quantised model's save_pretrained does not upload; call model.push_to_hub")
    for name, value in (("variant", variant), ("distributed_checkpoint", kwargs.get("distributed_checkpoint"))):
        if value:
            raise ValueError(f"an NVFP4 checkpoint has no {name}; leave it out, as nvfp4.save_model does")
    if is_main_process:
        _warn(write(model, Path(save_directory), max_shard_size=max_shard_size, state_dict=state_dict))
    return None


def take_over_saving(root: nn.Module) -> None:
    """Make the transformers models in `root` write real checkpoints. Their own method would write no loadable one."""
    for model in root.modules():
        if known_base(model, PRETRAINED) and _is_quantised(model):
            vars(model)["save_pretrained"] = partial(save_pretrained, model)


def hand_back_saving(root: nn.Module) -> None:
    """Undo that for dense models, and what `from_pretrained` noted of their quantisation."""
    for model in root.modules():
        if getattr(vars(model).get("save_pretrained"), "func", None) is save_pretrained:
            if (quantizer := vars(model).get("hf_quantizer")) is not None:
                quantizer.remove_quantization_config(model)
            if not any(map(attached, model.modules())):
                del vars(model)["save_pretrained"]
