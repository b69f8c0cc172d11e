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
from ridgeline.models.evo2 import compression, weights
from ridgeline.models.evo2.config import RELEASED, Config

FORMAT_KEY, ADAPTER_KEY = "ridgeline_evo2_format", "adapters_of"
DENSE_FORMAT, NEWEST_FORMAT = 1, 2  # the second adds smaller weights, and folders of adapters
TOY = "toy"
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


def is_local(source: str | os.PathLike[str]) -> bool:
    path = Path(source).expanduser()
    return path.exists() or Path(f"{path}{_PARTS[0]}").exists()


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
    if source == TOY:
        return Path(__file__).with_name(TOY)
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


def read_keys(folder: Path) -> dict[str, Any]:
    path = folder / checkpoints.CONFIG
    keys = checkpoints.read_json(path) if path.exists() else {}
    if FORMAT_KEY not in keys:
        raise ValueError(
            f"{folder} was not written by Evo2.save_pretrained or by a fine-tuning run that reached its first "
            "checkpoint; for one of Arc's files, name the .pt itself"
        )
    if (version := keys.pop(FORMAT_KEY)) not in range(1, NEWEST_FORMAT + 1):
        raise ValueError(f"{path} has format {version}, and this Ridgeline reads up to {NEWEST_FORMAT}; upgrade it")
    return keys


def read_config(folder: Path) -> tuple[Config, str | None]:
    """Also return how the weights are stored."""
    keys, path = read_keys(folder), folder / checkpoints.CONFIG
    if (kind := keys.pop("weights", None)) not in (None, *compression.LAYERS):
        raise ValueError(f"{path} is damaged: its weights are {kind!r}")
    try:
        return Config(layers=tuple(keys.pop("layers", ())), **keys), kind
    except TypeError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def write_config(folder: Path, keys: dict[str, Any]) -> None:
    (folder / checkpoints.CONFIG).write_text(json.dumps(keys, indent=2) + "\n")


def write_state(state: dict[str, torch.Tensor], config: Config, kind: str | None, folder: Path) -> None:
    weights.require_shapes(state, weights.shapes(config, kind), "the model")  # or the result would not load
    existing = folder / checkpoints.CONFIG
    earlier = checkpoints.read_json(existing) if existing.exists() else {}
    has_model = folder.is_dir() and any(checkpoints.is_of_a_checkpoint(path.name) for path in folder.iterdir())
    if has_model and (FORMAT_KEY not in earlier or ADAPTER_KEY in earlier):
        raise FileExistsError(f"{folder} holds another kind of model, which would be lost; choose another folder")
    version = {FORMAT_KEY: DENSE_FORMAT} if kind is None else {FORMAT_KEY: NEWEST_FORMAT, "weights": kind}
    with checkpoints.replacing(folder) as new:
        checkpoints.write_tensors(state, new, _SHARD_BYTES)
        write_config(new, version | asdict(config))
