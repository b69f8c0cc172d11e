"""Write a model as one of Arc's `.pt` files, for vortex and the evo2 package."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.io import outputs
from ridgeline.io.extras import require
from ridgeline.models.evo2 import compression, files, weights
from ridgeline.models.evo2 import config as configs
from ridgeline.models.evo2.fp8 import FP8Projection
from ridgeline.models.evo2.model import Network
from ridgeline.models.evo2.placement import FLOAT32
from ridgeline.nn import adapters
from ridgeline.nn.fp8 import rounds_input

_TABLE_WEIGHT = "blocks.0.projections.weight"
_TABLE_INPUTS = ("embedding_layer.weight", "blocks.0.pre_norm.scale")


def _dense(model: Network, name: str) -> Tensor:
    owner, _, attribute = name.rpartition(".")
    layer, found = adapters.split(model.get_submodule(owner))
    if isinstance(layer, FP8Projection):
        return layer.dense(torch.float32)
    if isinstance(layer, adapters.Adapted) or adapters.is_peft(type(layer)) or rounds_input(layer):
        raise ValueError(f"{owner} does more than its weights can say; merge its adapter, or load it without fp8='all'")
    if attribute != "weight":
        return getattr(layer, attribute)
    return sum((B.float() @ A.float() for A, B in found), compression.dense(layer, torch.float32))


def _fp8_entries(model: Network, base: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Return Transformer Engine's states, and block 0's projection, of which the model has only a table."""
    if base is None or (path := files.locate(base, True)).is_dir():
        raise ValueError("a model with FP8 projections needs base=, Arc's own file of it, for the states of those")
    stored = files.read_arc(path)
    for name in _TABLE_INPUTS:
        if name not in stored or not torch.equal(stored[name].bfloat16(), model.get_parameter(name).bfloat16().cpu()):
            raise ValueError(f"{name} differs from that in {path}, so this model does not come from that file")
    return {name: value for name, value in stored.items() if name.endswith("._extra_state") or name == _TABLE_WEIGHT}


def _as_stored(name: str, tensor: Tensor, config: configs.Config) -> Mapping[str, Tensor]:
    if name.endswith("Wqkv.weight"):
        tensor = tensor.unflatten(0, (3, config.heads, -1)).transpose(0, 1).flatten(0, 2)
    dtype = torch.float32 if name.endswith(FLOAT32) else torch.bfloat16
    return weights.in_vortex_layout({name: tensor.to("cpu", dtype, copy=True).contiguous()}, config)


@torch.no_grad()
def write(model: Network, path: Path, base: str | os.PathLike[str] | None) -> None:
    if path.suffix != ".pt":
        raise ValueError(f"Arc's files end in .pt, and {path} does not")
    outputs.check([path, settings := path.with_suffix(".yml")])
    config = model.config
    stored = _fp8_entries(model, base) if config.fp8 else {}
    for name in weights.shapes(replace(config, fp8=False)):
        if name not in stored:
            stored |= _as_stored(name, _dense(model, name), config)
    stored["unembed.weight"] = stored["embedding_layer.weight"]
    with outputs.replacing(path) as draft, outputs.text_file(settings) as text:
        torch.save(stored, draft)
        require("yaml", "evo2").safe_dump(configs.vortex_keys(config), text, default_flow_style=None)
