"""Find, read and write Evo 2's checkpoints: Arc's `.pt` files, and folders of safetensors."""

from __future__ import annotations

import io
import json
import os
import pickle
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ridgeline.io import checkpoints, signals
from ridgeline.io.extras import require
from ridgeline.models.evo2 import weights
from ridgeline.models.evo2.config import RELEASED, Config
from ridgeline.models.evo2.model import Network

FORMAT_KEY, FORMAT = "ridgeline_evo2_format", 1
_REPOSITORIES = {name: f"arcinstitute/{name}" for name in RELEASED}
_REPOSITORIES["evo2_7b_microviridae"] = "evo-design/evo-2-7b-8k-microviridae"
_IN_PARTS = ("evo2_40b", "evo2_40b_base")
_PARTS = (".part0", ".part1")
_SHARD_BYTES = 5 * 10**9


def model_name(source: str) -> str:
    """Return what a name, a repository, a file or a folder calls its model."""
    return Path(source).name.removesuffix(_PARTS[0]).removesuffix(_PARTS[1]).removesuffix(".pt")


def _join(parts: list[Path], whole: Path) -> Path:
    """Only one file can be mapped. The parts stay, and the whole appears only once it is complete."""
    with (
        signals.unwinding(),
        tempfile.TemporaryDirectory(prefix=f".{whole.name}.partial-", dir=whole.parent) as scratch,
    ):
        with (Path(scratch) / whole.name).open("wb") as target:
            for part in parts:
                with part.open("rb") as source:
                    shutil.copyfileobj(source, target)
        read_arc(Path(target.name))  # or a damaged part would leave a whole that is never joined again
        return Path(target.name).replace(whole)


def _download(name: str, repository: str) -> Path:
    hub, constants = require("huggingface_hub", "evo2"), require("huggingface_hub.constants", "evo2")
    joined = Path(constants.HF_HUB_CACHE).parent / f"{name}.pt"  # where the evo2 package keeps it too
    if name in RELEASED and joined.is_file():
        return joined
    try:
        files = [
            Path(hub.hf_hub_download(repository, f"{name}.pt{end}")) for end in (_PARTS if name in _IN_PARTS else ("",))
        ]
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"the Hub did not give {name}.pt from {repository}: {error}") from error
    return _join(files, joined) if name in _IN_PARTS else files[0]


def locate(source: str | os.PathLike[str], has_config: bool) -> Path:
    """Return one of Arc's files, or a folder. Given a configuration, any repository is taken to be like Arc's."""
    path = Path(source).expanduser()
    whole = path.with_suffix("") if path.suffix in _PARTS else path
    if whole.exists():
        return whole
    if (parts := [Path(f"{whole}{end}") for end in _PARTS])[0].is_file():
        return _join(parts, whole)
    if not isinstance(source, str) or whole.suffix == ".pt":
        raise FileNotFoundError(f"there is no file or folder {path}")
    for name, repository in _REPOSITORIES.items():
        if source in (name, repository):
            return _download(name, repository)
    if "/" not in source:
        raise FileNotFoundError(f"{source} is neither a file, a folder, a repository nor one of {', '.join(RELEASED)}")
    return _download(path.name, source) if has_config else checkpoints.locate(source)


def read_arc(path: Path) -> dict[str, Any]:
    """Map the file into memory. Nothing in it is run."""
    try:
        with torch.serialization.safe_globals([io.BytesIO]):  # Transformer Engine's states
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} holds more than tensors, so it cannot be loaded safely") from error
    except (RuntimeError, OSError) as error:
        raise ValueError(f"{path} is truncated, damaged or no file of torch.save: {error}") from error
    if not isinstance(stored, dict):
        raise ValueError(f"{path} holds a {type(stored).__name__}, expected a dictionary of tensors")
    return stored


def read_config(folder: Path) -> Config:
    path = folder / checkpoints.CONFIG
    keys = checkpoints.read_json(path) if path.exists() else {}
    if FORMAT_KEY not in keys:
        raise ValueError(
            f"{folder} was not written by Evo2.save_pretrained; for one of Arc's files, name the .pt itself"
        )
    if (version := keys.pop(FORMAT_KEY)) != FORMAT:
        raise ValueError(f"{path} has format {version}, and this Ridgeline reads format {FORMAT}; upgrade it")
    try:
        return Config(layers=tuple(keys.pop("layers", ())), **keys)
    except TypeError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def write(model: Network, folder: Path) -> None:
    state, existing = model.state_dict(), folder / checkpoints.CONFIG
    weights.require_shapes(state, weights.shapes(model.config), "the model")  # or the result would not load
    has_model = folder.is_dir() and any(checkpoints.is_of_a_checkpoint(path.name) for path in folder.iterdir())
    if has_model and not (existing.exists() and FORMAT_KEY in checkpoints.read_json(existing)):
        raise FileExistsError(f"{folder} holds another kind of model, which would be lost; choose another folder")
    with checkpoints.replacing(folder) as new:
        checkpoints.write_tensors(state, new, _SHARD_BYTES)
        (new / checkpoints.CONFIG).write_text(json.dumps({FORMAT_KEY: FORMAT, **asdict(model.config)}, indent=2) + "\n")
