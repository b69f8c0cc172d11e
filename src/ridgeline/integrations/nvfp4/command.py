"""What `ridgeline quantize` does."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from ridgeline.integrations.nvfp4 import files, schemes, scoring
from ridgeline.integrations.nvfp4.extras import require
from ridgeline.integrations.nvfp4.loading import load_model
from ridgeline.integrations.nvfp4.quantizing import checked_rotation, quantize_model
from ridgeline.integrations.nvfp4.saving import save_model
from ridgeline.runtime import checks
from ridgeline.runtime import device as devices

Bar = Callable[[], AbstractContextManager[Callable[[str, int, int], None]]]
_MIB = 2**20


def _check_target(out: Path) -> None:
    """Fail before the work is done. Quantising loses information, so only its own kind of result is replaced."""
    nearest = next(path for path in (out, *out.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"cannot write {out}: {nearest} is not a writable folder")
    if (out / files.CONFIG).exists() or any(out.glob("model*.safetensors")):
        try:
            schemes.read(out)
        except (OSError, ValueError):
            raise ValueError(
                f"{out} holds a model that is not NVFP4, which would be lost; choose another folder"
            ) from None


def _original(folder: Path, dtype: torch.dtype | str) -> Any:
    options = {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
    model, info = require("transformers").AutoModelForCausalLM.from_pretrained(folder, **options)
    if info["missing_keys"]:  # transformers has filled them at random
        raise ValueError(f"{folder}: {min(info['missing_keys'])} is missing")
    return model


def _tokenizer(folder: Path) -> Any:
    has_one = any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model"))
    return require("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if has_one else None


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or devices.best_device()).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"the device {name!r} cannot be used: {error}") from None


def run(arguments: argparse.Namespace, bar: Bar) -> None:
    out, device = arguments.out, _device(arguments.device)
    limit = checks.integer("--eval-tokens", arguments.eval_tokens, 1)
    options = {"search": arguments.search, "rotation": checked_rotation("--rotation", arguments.rotation)}
    _check_target(out)
    text = None if arguments.eval is None else scoring.read_text(arguments.eval)
    require("transformers").utils.logging.disable_progress_bar()
    folder = files.locate(arguments.model)
    if schemes.find(folder)[1] is not None:
        raise ValueError(f"{arguments.model} is already quantised")
    files.map_tensors(folder)  # names a damaged shard, which transformers does not
    tokenizer = _tokenizer(folder)
    if text is not None:
        if tokenizer is None:
            raise ValueError(f"--eval needs a tokenizer, and {arguments.model} has none")
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: limit + 1])
        if len(tokens) < 2:
            raise ValueError(f"{arguments.eval} has {len(tokens)} tokens, expected 2 or more")

    model = _original(folder, "auto")
    with bar() as progress:
        report = quantize_model(model, skip=arguments.skip, device=device, progress=progress, **options)
    print(report)
    save_model(model, out, tokenizer=tokenizer)
    before, after = (files.weight_bytes(each) / _MIB for each in (folder, out))
    print(f"Weights: {before:,.1f} MiB -> {after:,.1f} MiB ({before / after:.2f}x smaller), in {out}")
    if text is None:
        return

    dtype = torch.float32 if device.type == "cpu" else model.dtype  # most CPUs are slow in 16 bits
    del model
    with bar() as progress:
        models = (_original(folder, dtype).to(device), load_model(out, device=device, dtype=dtype))
        scores = scoring.compare(*models, tokens, progress)
    print(f"Perplexity on {scores.tokens:,} tokens: {scores.perplexity_before:.3f} -> {scores.perplexity_after:.3f}")
    print(f"KL divergence from the original: {scores.kl_divergence:.4f} nats a token")
