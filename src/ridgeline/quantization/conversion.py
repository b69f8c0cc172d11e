"""What `ridgeline quantize` does."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.io import checkpoints
from ridgeline.quantization import extra_content, saving, schemes, scoring
from ridgeline.quantization.extras import require_transformers
from ridgeline.quantization.loading import load_model
from ridgeline.quantization.quantizing import checked_rotation, quantize_model
from ridgeline.runtime import checks
from ridgeline.runtime import device as devices

Bar = Callable[[], AbstractContextManager[Callable[[str, int, int], None]]]
_MIB = 2**20
_NAMES_SHOWN = 3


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


def _tokens(folder: Path, arguments: argparse.Namespace, text: str) -> Tensor:
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model")):
        raise ValueError(f"--eval needs a tokenizer, and {arguments.model} has none")
    with _reading(f"the tokenizer in {folder}"):
        tokenizer = require_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: arguments.eval_tokens + 1])
    if len(tokens) < 2:
        raise ValueError(f"{arguments.eval} has {len(tokens)} tokens, expected 2 or more")
    return tokens


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or devices.best_device()).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"the device {name!r} cannot be used: {error}") from None


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")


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


def _quantize(folder: Path, arguments: argparse.Namespace, device: torch.device, outdated: set[str], bar: Bar) -> None:
    stored = checkpoints.map_tensors(folder)  # names a damaged shard, which transformers does not
    model, out = _original(folder), arguments.out
    unused, (copied, left) = extra_content.unused_tensors(stored, model), _files_to_copy(folder, out, outdated)
    options = {name: getattr(arguments, name) for name in ("search", "skip", "rotation", "share_scales")}
    with bar() as progress:
        print(quantize_model(model, device=device, progress=progress, **options))
    problems = saving.write(model, out, other_files=copied, unused_tensors=unused, outdated=outdated)

    if unused:
        print(f"Copied as they are, since {type(model).__name__} does not use them: {_some(sorted(unused))}")
    if left:
        print(f"Not copied: {', '.join(path.name for path in left)}")
    before, after = (checkpoints.weight_bytes(each) / _MIB for each in (folder, out))
    print(f"Weights: {before:,.1f} MiB -> {after:,.1f} MiB ({before / after:.2f}x smaller), in {out}")
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)


def _evaluate(folder: Path, out: Path, tokens: Tensor, device: torch.device, bar: Bar) -> None:
    models, scores = (_original(folder), load_model(out)), None
    with bar() as progress:
        try:
            scores = scoring.compare(*models, tokens, progress, device)
        except torch.OutOfMemoryError:
            print(f"warning: a block or the logits do not fit on {device}, so the CPU scores", file=sys.stderr)
        scores = scores or scoring.compare(*models, tokens, progress, torch.device("cpu"))
    print(f"Perplexity on {scores.tokens:,} tokens: {scores.perplexity_before:.3f} -> {scores.perplexity_after:.3f}")
    print(f"KL divergence from the original: {scores.kl_divergence:.4f} nats a token")


def run(arguments: argparse.Namespace, bar: Bar) -> None:
    logging = require_transformers().utils.logging
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # its report of odd tensors would bury the one line that names the cause
    out, device = arguments.out, _device(arguments.device)
    checks.integer("--eval-tokens", arguments.eval_tokens, 1)
    checked_rotation("--rotation", arguments.rotation)
    _check_target(out)
    outdated = extra_content.files_of_earlier_model(out)
    text = None if arguments.eval is None else scoring.read_text(arguments.eval)
    if text is not None and any((out / name).resolve() == arguments.eval.resolve() for name in outdated):
        raise ValueError(f"{arguments.eval} belongs to the model that this would replace; score a copy of it")
    folder = checkpoints.locate(arguments.model)
    if schemes.find(folder)[1] is not None:
        raise ValueError(f"{arguments.model} is already quantised")
    tokens = None if text is None else _tokens(folder, arguments, text)

    _quantize(folder, arguments, device, outdated, bar)
    if tokens is not None:
        gc.collect()  # the quantised model refers to itself
        _evaluate(folder, out, tokens, device, bar)
