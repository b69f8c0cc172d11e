"""Compare a model in fewer bits with its dense self. They are loaded one after the other."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.io import sequences
from ridgeline.models.evo2 import compression, passes, tokens
from ridgeline.models.evo2.api import Evo2
from ridgeline.models.evo2.jobs.model_choice import ModelChoice
from ridgeline.runtime.checks import integer

_WINDOW = 8192
_MOST_BASES = 2**20  # each takes 2 KiB of the host's memory for each model


class Comparison(NamedTuple):
    terms: int
    dense_loss: float
    loss: float
    divergence: float
    movement: float
    agreement: float


def _first_bases(path: Path, most: int) -> list[bytes]:
    found = []
    for record in sequences.read(path):
        found.append(record.bases[:most])
        if (most := most - len(found[-1])) == 0:
            break
    if max(map(len, found)) < 2:
        raise ValueError(f"{path} starts with no record of two bases or more")
    return found


@torch.no_grad()
def _distributions(model: Evo2, records: list[bytes], chunk_size: int | None) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities of all tokens at each base that has one before it, and those bases."""
    length = min(_WINDOW, model.config.context)
    windows = [record[start : start + length] for record in records for start in range(0, len(record) - 1, length)]
    found = []
    for lengths, _, stream in passes.run(model, windows, passes.chunk_size(model, chunk_size), None, passes.unheard):
        found += [own[:-1] for own in model._logits(stream)[0].float().log_softmax(1).cpu().split(lengths)]
    return torch.cat(found), tokens.as_tensor(b"".join(window[1:] for window in windows), torch.device("cpu"))


def compare(choice: ModelChoice, path: Path, bases: int, dense_device: str | None) -> Comparison:
    if choice.weights is None and choice.fp8 == "auto":
        raise ValueError("there is nothing to compare; give --weights fp8, --weights nvfp4 or --fp8 all")
    if integer("--bases", bases, 2) > _MOST_BASES:
        raise ValueError(f"--bases is {bases:,}, expected at most {_MOST_BASES:,}")
    if choice.is_random and dense_device is not None:
        raise ValueError("random weights depend on their device, so they cannot go with --dense-device")
    records = _first_bases(path, bases)
    model = replace(choice, weights=None, fp8="auto", device=dense_device or choice.device).load()
    if kind := compression.kind_of(model):
        raise ValueError(f"{choice.source} is already in {kind}; give the dense model that it was made from")
    dense, targets = _distributions(model, records, choice.chunk_size)
    del model
    small, _ = _distributions(choice.load(), records, choice.chunk_size)
    before, after = (each.gather(1, targets[:, None]).double() for each in (dense, small))
    return Comparison(
        len(targets),
        -float(before.mean()),
        -float(after.mean()),
        float((dense.exp() * (dense - small)).sum(1).double().mean()),
        float((after - before).square().mean().sqrt()),
        float((dense.argmax(1) == small.argmax(1)).double().mean()),
    )
