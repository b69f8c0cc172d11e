"""What belongs to a model beside the tensors that its class uses: other files, and other tensors.

A checkpoint lists them under a key of its `config.json`. So loading can tell such tensors from damage, and the next
checkpoint in that folder can tell such files from the user's own.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from ridgeline.io import checkpoints

KEY, FORMAT = "ridgeline", 1
_TEMPLATES = "additional_chat_templates"
_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|chat_template|tekken)\.json|chat_template\.jinja"
    rf"|(merges|vocab)\.txt|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model|{_TEMPLATES}"
)
_PROCESSOR = re.compile(r"(\w*processor|audio_tokenizer)_config\.json")
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|gguf|h5|msgpack|ot|tflite|onnx(_data)?)(\.index\.json)?")


class Listing(NamedTuple):
    files: list[str]
    unused_tensors: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **self._asdict()}


def read_listing(folder: Path) -> Listing:
    path = folder / checkpoints.CONFIG
    found = checkpoints.read_json(path).get(KEY, Listing([], []).as_json())
    if isinstance(found, dict) and found.get("format", FORMAT) != FORMAT:
        raise ValueError(f"{path} has format {found['format']}, and this Ridgeline reads format {FORMAT}; upgrade it")
    lists = [found.get(name) if isinstance(found, dict) else None for name in Listing._fields]
    if not all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists):
        raise ValueError(f"{path} has a damaged {KEY!r} entry, expected lists named {' and '.join(Listing._fields)}")
    return Listing(*lists)  # type: ignore[arg-type]


def tokenizer_files(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*") if _TOKENIZER.fullmatch(path.name)}


def is_read_by_transformers(name: str) -> bool:
    return bool(_TOKENIZER.fullmatch(name) or _PROCESSOR.fullmatch(name))


def files_of_earlier_model(folder: Path) -> set[str]:
    """Return the names in `folder` that would describe the wrong model once its checkpoint is replaced."""
    if not (folder / checkpoints.CONFIG).exists():
        return set()
    listed = read_listing(folder).files
    return {path.name for path in folder.iterdir() if path.name in listed or is_read_by_transformers(path.name)}


def other_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Divide a source's entries, but for its checkpoint, into those to copy and other weights and folders."""
    copied: list[Path] = []
    left: list[Path] = []
    for path in sorted(folder.iterdir()):
        if not (path.name.startswith(".") or checkpoints.is_of_a_checkpoint(path.name)):
            is_copied = path.name == _TEMPLATES or (path.is_file() and not _WEIGHTS.fullmatch(path.name))
            (copied if is_copied else left).append(path)
    return copied, left
