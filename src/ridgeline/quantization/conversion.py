"""Turn a dense checkpoint into an NVFP4 one, and score the result. `ridgeline quantize` runs this."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ridgeline.integrations.patching import Report
from ridgeline.io import checkpoints
from ridgeline.quantization import extra_content, saving, schemes, scoring
from ridgeline.quantization.extras import require_transformers
from ridgeline.quantization.loading import load_model
from ridgeline.quantization.quantizing import checked_rotation, quantize_model
from ridgeline.runtime import checks
from ridgeline.runtime import device as devices

Progress = Callable[[str, int, int], None]  # hears the current step's name, the steps done, and their number


class Outcome(NamedTuple):
    report: Report
    model_class: str
    unused_tensors: list[str]  # that were copied as they are
    files_left: list[str]  # that were not copied
    bytes_before: int
    bytes_after: int
    problems: list[str]  # that other programs will have with the result


def _check_target(out: Path) -> None:
    """Fail before the work is done. Quantising loses information, so only its own kind of result is replaced."""
    nearest = next(path for path in (out, *out.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"cannot write {out}: {nearest} is not a writable folder")
    if (out / checkpoints.CONFIG).exists() or any(out.glob("model*.safetensors")):
        try:
            schemes.read(out)
        except (OSError, ValueError):
            raise ValueError(
                f"{out} holds a model that is not NVFP4, which would be lost; choose another folder"
            ) from None


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """transformers and the libraries below it meet a damaged file with errors of every type."""
    try:
        yield
    except Exception as error:
        if devices.is_out_of_memory(error):
            raise
        raise ValueError(f"transformers cannot read {what}: {type(error).__name__}: {error}") from error


def _original(folder: Path) -> Any:
    transformers = require_transformers()
    options = {"dtype": "auto", "use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
    with _reading(f"the model in {folder}"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # AutoModelForCausalLM would take only the language model out of some that also see.
        kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
        if config.is_encoder_decoder or transformers.GenerationMixin not in getattr(kind, "__mro__", ()):
            kind = transformers.AutoModelForCausalLM
        model, info = kind.from_pretrained(folder, ignore_mismatched_sizes=True, **options)
    # transformers has filled both kinds at random.
    if info["missing_keys"]:
        raise ValueError(f"{folder}: {min(info['missing_keys'])} is missing")
    if info["mismatched_keys"]:
        key, found, expected = min(info["mismatched_keys"])
        raise ValueError(
            f"{folder}: {key} has shape {tuple(found)}, and {checkpoints.CONFIG} asks for {tuple(expected)}"
        )
    return model


def _tokenizer(folder: Path, source: str) -> Any:
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model")):
        raise ValueError(f"--eval needs a tokenizer, and {source} has none")
    with _reading(f"the tokenizer in {folder}"):
        return require_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _files_to_copy(folder: Path, out: Path, outdated: set[str]) -> tuple[list[Path], list[Path]]:
    """Return those to copy and those to leave. A file of the user's in `out`, such as a README, is not replaced."""
    copied, left = extra_content.other_files(folder)
    taken = [
        path
        for path in copied
        if (out / path.name).exists()
        and path.name not in outdated
        and not extra_content.is_read_by_transformers(path.name)
    ]
    return [path for path in copied if path not in taken], [p for p in left + taken if p.resolve() != out.resolve()]


class Conversion:
    """Making one finds every error that can be found before the long work starts.

    Args:
        source: A checkpoint's folder, or its name on the Hub.
        text_file: What `evaluate` scores, up to `most_tokens` of it.
        options: Those of `quantize_model`.
    """

    def __init__(
        self, source: str, out: Path, device: str | None, text_file: Path | None, most_tokens: int, **options: Any
    ) -> None:
        self.out, self.device, self._options = out, devices.usable(device), options
        checks.integer("--eval-tokens", most_tokens, 1)
        checked_rotation("--rotation", options.get("rotation"))
        _check_target(out)
        self._outdated = extra_content.files_of_earlier_model(out)
        text = None if text_file is None else scoring.read_text(text_file)
        if text_file is not None and any((out / name).resolve() == text_file.resolve() for name in self._outdated):
            raise ValueError(f"{text_file} belongs to the model that this would replace; score a copy of it")
        self._folder = checkpoints.locate(source)
        if schemes.find(self._folder)[1] is not None:
            raise ValueError(f"{source} is already quantised")
        if text is not None:
            tokens = _tokenizer(self._folder, source)(text, verbose=False).input_ids[: most_tokens + 1]
            if len(tokens) < 2:
                raise ValueError(f"{text_file} has {len(tokens)} tokens, expected 2 or more")
            self._tokens = torch.tensor(tokens)

    def quantize(self, progress: Progress) -> Outcome:
        folder, out = self._folder, self.out
        stored = checkpoints.map_tensors(folder)  # names a damaged shard, which transformers does not
        model = _original(folder)
        unused, (copied, left) = (
            extra_content.unused_tensors(stored, model),
            _files_to_copy(folder, out, self._outdated),
        )
        report = quantize_model(model, device=self.device, progress=progress, **self._options)
        problems = saving.write(model, out, other_files=copied, unused_tensors=unused, outdated=self._outdated)
        sizes = checkpoints.weight_bytes(folder), checkpoints.weight_bytes(out)
        return Outcome(report, type(model).__name__, sorted(unused), [path.name for path in left], *sizes, problems)

    def evaluate(self, progress: Progress, warn: Callable[[str], None]) -> scoring.Scores:
        """Compare the written checkpoint with its original."""
        gc.collect()  # the quantised model refers to itself
        models = _original(self._folder), load_model(self.out)
        try:
            return scoring.compare(*models, self._tokens, progress, self.device)
        except torch.OutOfMemoryError:
            warn(f"a block or the logits do not fit on {self.device}, so the CPU scores")
        return scoring.compare(*models, self._tokens, progress, torch.device("cpu"))
