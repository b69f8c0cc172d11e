"""Read and write the files of a checkpoint folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ridgeline.io import signals
from ridgeline.io.extras import require

CONFIG, MODELOPT_CONFIG, GENERATION_CONFIG = "config.json", "hf_quant_config.json", "generation_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OF_A_CHECKPOINT = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(hf_quant_|generation_)?config\.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def is_of_a_checkpoint(name: str) -> bool:
    return _OF_A_CHECKPOINT.fullmatch(name) is not None


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Return the folder, which for a name on the Hugging Face Hub is downloaded first."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file, expected a checkpoint's folder")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"there is no folder {path}")
    wanted = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.md", "LICENSE*", "NOTICE*"]
    unwanted = ["*/*.json", "*/*.safetensors", "*/*.txt", "*/*.model", "*/*.md", "consolidated*"]
    download = require("huggingface_hub").snapshot_download
    try:
        return Path(download(source, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"there is no folder {path}, and the Hub did not give that model: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
    return content


def _shards(folder: Path) -> dict[str, set[str]]:
    """Return the files of weights, each with the tensors that the index promises."""
    if (folder / _WEIGHTS).exists():
        return {_WEIGHTS: set()}
    if not (folder / _INDEX).exists():
        raise FileNotFoundError(f"{folder} has neither {_WEIGHTS} nor {_INDEX}; only safetensors files are read")
    places = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(places, dict):
        raise ValueError(f"{folder / _INDEX} has no weight_map")
    shards: dict[str, set[str]] = {}
    for key, name in places.items():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{folder / _INDEX} puts {key} in {name!r}, expected a file in the same folder")
        shards.setdefault(name, set()).add(key)
    return shards


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Return a file's tensors. They are mapped into memory, and read only when used."""
    safetensors = require("safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dictionary)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None


def map_tensors(folder: Path) -> dict[str, Tensor]:
    """Return a checkpoint's tensors, mapped."""
    tensors: dict[str, Tensor] = {}
    for name, promised in _shards(folder).items():
        path = folder / name
        if not path.is_file():
            raise FileNotFoundError(f"the shard {path} is missing")
        shard = read_safetensors(path)
        if absent := promised - shard.keys():
            raise ValueError(f"{path} lacks {min(absent)}, which {_INDEX} puts there")
        tensors |= {key: shard[key] for key in promised or shard}
    return tensors


def write_safetensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        require("safetensors.torch").save_file(tensors, path, metadata=metadata)
    except require("safetensors").SafetensorError as error:  # a full disk
        raise OSError(f"cannot write {path.name}: {error}") from None
    path.chmod(usual_mode)  # safetensors makes files that only their owner can read


def write_tensors(tensors: dict[str, Tensor], folder: Path, max_shard_size: int | str) -> None:
    split = require("huggingface_hub").split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for name, keys in split.filename_to_tensors.items():
        # A copy of one shard at a time, since safetensors refuses tensors that share memory.
        shard = {key: tensors[key].detach().to("cpu", copy=True).contiguous() for key in keys}
        write_safetensors(shard, folder / name, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def weight_bytes(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in _shards(folder))


def _move_in(new: Path, folder: Path, old: Path, also_outdated: Collection[str]) -> None:
    """Move the files of `new` into `folder`, and those that they outdate into `old`. An error undoes every move."""
    names = {path.name for path in new.iterdir()}
    present = [path.name for path in folder.iterdir()]
    outdated = [name for name in present if name in names or name in also_outdated or is_of_a_checkpoint(name)]
    # The configuration leaves first and comes last, so that a mixture of two checkpoints can never be loaded.
    moves = [(folder / name, old / name) for name in sorted(outdated, key=CONFIG.__ne__)]
    moves += [(new / name, folder / name) for name in sorted(names, key=CONFIG.__eq__)]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise


@contextlib.contextmanager
def replacing(folder: Path, outdated: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files replace the checkpoint in `folder`, and `outdated`, if the block succeeds."""
    with signals.unwinding():
        yield from _replacing(folder.expanduser().resolve(), outdated)


def _replacing(folder: Path, outdated: Collection[str]) -> Iterator[Path]:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, expected a folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    is_confined = folder.exists() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK))
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder if is_confined else folder.parent))
    new, old, succeeded = scratch / "new", scratch / "old", False
    try:
        new.mkdir()
        old.mkdir()
        yield new
        for path in new.rglob("*"):
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        if folder.exists():
            _move_in(new, folder, old, outdated)
        else:
            os.replace(new, folder)
        succeeded = True
    finally:
        if succeeded or not any(old.glob("*")):  # else the undoing has failed too, and `old` is the only copy
            shutil.rmtree(scratch, ignore_errors=True)
