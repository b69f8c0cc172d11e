"""Turn a dense checkpoint into an NVFP4 one, and score the result. `ridgeline quantize` runs this."""

from __future__ import annotations

import gc
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.integrations.patching import Report
from ridgeline.io import checkpoints
from ridgeline.quantization import extra_content, saving, schemes, scoring, skeleton
from ridgeline.quantization.extras import require_transformers
from ridgeline.quantization.loading import load_model
from ridgeline.quantization.names import Names
from ridgeline.quantization.on_load import NVFP4Config, Refusal
from ridgeline.quantization.quantizing import checked_method, quantize_model
from ridgeline.quantization.rounding import checked_rotation
from ridgeline.runtime import checks
from ridgeline.runtime import device as devices

_CALIBRATION_WINDOW = 512
Progress = Callable[[str, int, int], None]  # hears the current step's name, the steps done, and their number


class Text(NamedTuple):
    path: Path | None
    most_tokens: int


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
        if devices.is_out_of_memory(error) or isinstance(error, Refusal):
            raise
        raise ValueError(f"transformers cannot read {what}: {type(error).__name__}: {error}") from error


def _class_and_config(folder: Path) -> tuple[Any, Any]:
    transformers = require_transformers()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # AutoModelForCausalLM would take only the language model out of some that also see.
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if config.is_encoder_decoder or transformers.GenerationMixin not in getattr(kind, "__mro__", ()):
        kind = transformers.AutoModelForCausalLM
    return kind, config


def _unused_tensors(folder: Path) -> dict[str, Tensor]:
    """Check the others without reading them. transformers would fill those at random that are missing or misshapen."""
    stored = checkpoints.map_tensors(folder)  # names a damaged shard, which transformers does not
    with _reading(f"the model in {folder}"):
        model = skeleton.build(*_class_and_config(folder))
    names, ties = Names(model), model.all_tied_weights_keys
    found = names.converted({names.in_model(key): tensor.to("meta") for key, tensor in stored.items()})
    present = {*found, *(key for pair in ties.items() if not found.keys().isdisjoint(pair) for key in pair)}
    for key, like in sorted(model.state_dict().items()):
        if key not in present and not any(re.search(each, key) for each in model._keys_to_ignore_on_load_missing or ()):
            raise ValueError(f"{folder}: {key} is missing")
        if (shape := found.get(key, like).shape) != like.shape:
            asked = f"{checkpoints.CONFIG} asks for {tuple(like.shape)}"
            raise ValueError(f"{folder}: {key} has shape {tuple(shape)}, and {asked}")
    return {key: tensor for key, tensor in stored.items() if not names.is_used(key)}


def _original(folder: Path, **options: Any) -> Any:
    with _reading(f"the model in {folder}"):
        kind, _ = _class_and_config(folder)
        return kind.from_pretrained(folder, dtype="auto", use_safetensors=True, trust_remote_code=False, **options)


def _tokens(folder: Path, source: str, flag: str, path: Path, text: str) -> Tensor:
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model")):
        raise ValueError(f"{flag} needs a tokenizer, and {source} has none")
    with _reading(f"the tokenizer in {folder}"):
        tokenizer = require_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if len(tokens := tokenizer(text, verbose=False).input_ids) < 2:
        raise ValueError(f"{path} has {len(tokens)} tokens, expected 2 or more")
    return torch.tensor(tokens)


def calibration_batches(tokens: Tensor, most: int, window: int) -> list[Tensor]:
    """Return windows that are spread evenly over a text, as batches of one."""
    window = min(window, most, len(tokens))
    starts = torch.linspace(0, len(tokens) - window, min(most, len(tokens)) // window, dtype=torch.float64)
    return [tokens[None, start : start + window] for start in starts.long().tolist()]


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
        scored, calibration: The texts that `evaluate` scores and that the model is calibrated on, if there are any.
        options: The rest of those of `quantize_model`.
    """

    def __init__(
        self, source: str, out: Path, device: str | None, scored: Text, calibration: Text, **options: Any
    ) -> None:
        self.out, self.device, self._options = out, devices.usable(device), options
        checked_rotation("--rotation", options["rotation"])
        self._method = checked_method(options.pop("method"), calibration.path is not None, options["search"])
        _check_target(out)
        self._outdated, texts = extra_content.files_of_earlier_model(out), {}
        for flag, (path, most) in {"--eval": scored, "--calibration": calibration}.items():
            checks.integer(f"{flag}-tokens", most, 1)
            if path is not None:
                texts[flag] = path, scoring.read_text(path)
                if any((out / name).resolve() == path.resolve() for name in self._outdated):
                    verb = "score" if flag == "--eval" else "calibrate on"
                    raise ValueError(f"{path} belongs to the model that this would replace; {verb} a copy of it")
        self._folder = checkpoints.locate(source)
        if schemes.find(self._folder)[1] is not None:
            raise ValueError(f"{source} is already quantised")
        self._tokens = {flag: _tokens(self._folder, source, flag, *text) for flag, text in texts.items()}
        self._most_scored, self._most_calibration = scored.most_tokens, calibration.most_tokens

    def _quantised(self, progress: Progress) -> tuple[Any, Report]:
        """Without calibration the dense model is never in memory."""
        if self._method is None:
            config = NVFP4Config(device=str(self.device), progress=progress, **self._options)
            model = _original(self._folder, quantization_config=config)
            return model, model.hf_quantizer.report
        model = _original(self._folder)
        window = scoring.window_of(model, _CALIBRATION_WINDOW)
        batches = calibration_batches(self._tokens["--calibration"], self._most_calibration, window)
        options: dict[str, Any] = self._options | {"calibration": batches, "method": self._method}
        return model, quantize_model(model, device=self.device, progress=progress, **options)

    def quantize(self, progress: Progress) -> Outcome:
        folder, out = self._folder, self.out
        unused, (copied, left) = _unused_tensors(folder), _files_to_copy(folder, out, self._outdated)
        model, report = self._quantised(progress)
        problems = saving.write(model, out, other_files=copied, unused_tensors=unused, outdated=self._outdated)
        sizes = checkpoints.weight_bytes(folder), checkpoints.weight_bytes(out)
        return Outcome(report, type(model).__name__, sorted(unused), [path.name for path in left], *sizes, problems)

    def evaluate(self, progress: Progress, warn: Callable[[str], None]) -> scoring.Scores:
        """Compare the written checkpoint with its original."""
        gc.collect()  # the quantised model refers to itself
        models, tokens = (
            (_original(self._folder), load_model(self.out)),
            self._tokens["--eval"][: self._most_scored + 1],
        )
        try:
            return scoring.compare(*models, tokens, progress, self.device)
        except torch.OutOfMemoryError:
            warn(f"a block or the logits do not fit on {self.device}, so the CPU scores")
        return scoring.compare(*models, tokens, progress, torch.device("cpu"))
