"""A folder of LoRA adapters. It is peft's format, with a `config.json` that names the model under them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ridgeline.io import checkpoints
from ridgeline.models.evo2 import files, weights
from ridgeline.models.evo2.model import Network
from ridgeline.nn.adapters import Adapted
from ridgeline.ops.mlp.low_rank import LowRank

_WEIGHTS, _PEFT_CONFIG, _PREFIX = "adapter_model.safetensors", "adapter_config.json", "base_model.model."


class Base(NamedTuple):
    """How the model under the adapters was loaded."""

    source: str
    config: Any  # evo2's keys, for one of Arc's files
    weights: str | None
    fingerprint: str


def fingerprint(model: Network) -> str:
    """Hash what is the same on any device, in any dtype and under any `weights=`, and what fine-tuning changes."""
    digest = hashlib.sha256(repr((model.config.layers, float(model.config.position_divisor))).encode())
    for name, tensor in model.state_dict().items():
        if name.startswith(("blocks.0.mlp.", "embedding_layer.")) or name.endswith(".scale"):
            digest.update(weights.sample(tensor).bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def write(folder: Path, trained: Mapping[str, Tensor], peft_config: Any, base: Base) -> None:
    """`trained` has the names of the model's parameters, with peft's name for the adapter in them."""
    tensors = {_PREFIX + name.replace(".default.", "."): tensor.contiguous() for name, tensor in trained.items()}
    with checkpoints.replacing(folder) as new:
        checkpoints.write_safetensors(tensors, new / _WEIGHTS, {"format": "pt"})
        peft_config.save_pretrained(new)
        files.write_config(new, {files.FORMAT_KEY: files.NEWEST_FORMAT, files.ADAPTER_KEY: base._asdict()})


def read_base(folder: Path) -> Base | None:
    """Return None if the folder holds a whole model."""
    if (keys := files.read_keys(folder).get(files.ADAPTER_KEY)) is None:
        return None
    try:
        return Base(**keys)
    except TypeError as error:
        raise ValueError(f"{folder / checkpoints.CONFIG} is damaged: {error}") from None


def _read(folder: Path) -> dict[str, LowRank]:
    settings, stored = checkpoints.read_json(folder / _PEFT_CONFIG), checkpoints.read_safetensors(folder / _WEIGHTS)
    if changed := [key for key in ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern") if settings.get(key)]:
        raise ValueError(f"{folder / _PEFT_CONFIG} has {changed[0]}, which only peft can load")
    names = {key.removeprefix(_PREFIX).rpartition(".lora_")[0] for key in stored}
    if stored.keys() != {f"{_PREFIX}{name}.lora_{factor}.weight" for name in names for factor in "AB"}:
        raise ValueError(f"{folder / _WEIGHTS} holds other tensors than pairs of lora_A and lora_B")
    if not all(tensor.isfinite().all() for tensor in stored.values()):
        raise ValueError(f"{folder / _WEIGHTS} holds a NaN or an infinity")
    scale = settings["lora_alpha"] / settings["r"]
    return {
        name: LowRank(stored[f"{_PREFIX}{name}.lora_A.weight"], scale * stored[f"{_PREFIX}{name}.lora_B.weight"])
        for name in sorted(names)
    }


@torch.no_grad()
def apply(model: Network, folder: Path, base: Base) -> None:
    """Merge the adapters into dense weights, and put them beside smaller ones."""
    if fingerprint(model) != base.fingerprint:
        raise ValueError(f"the model under the adapters in {folder} is not the {base.source} that they were trained on")
    modules, dtype = dict(model.named_modules()), model.embedding_layer.weight.dtype
    for name, (A, B) in _read(folder).items():
        layer = modules.get(name)
        if not isinstance(layer, nn.Linear) or (len(B), A.shape[1]) != (layer.out_features, layer.in_features):
            raise ValueError(
                f"{folder} has an adapter for {name}, and the model has no plain layer of that shape there"
            )
        A, B = (factor.to(layer.weight.device, torch.promote_types(dtype, torch.float32)) for factor in (A, B))
        if type(layer) is nn.Linear:
            layer.weight.copy_(torch.addmm(layer.weight.to(A.dtype), B, A))
        else:
            model.set_submodule(name, Adapted(layer, LowRank(A.to(dtype), B.to(dtype))).eval())
