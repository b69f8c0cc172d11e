"""Round an Evo 2 to NVFP4 with a FASTA file as calibration data."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ridgeline.io import sequences
from ridgeline.models.evo2 import compression, tokens
from ridgeline.models.evo2.api import Evo2
from ridgeline.quantization import quantize_model
from ridgeline.runtime import checks

_WINDOW, _SHORTEST = 2048, 2


def windows(path: Path, most_bases: int, context: int) -> list[Tensor]:
    """Return a fixed sample from all over the file, as batches of one. It keeps no more than that in memory."""
    length = min(_WINDOW, context, checks.integer("--calibration-bases", most_bases, _SHORTEST))
    rng, chosen, total = random.Random(0), list[tuple[float, bytes]](), 0
    for record in sequences.read(path):
        for start in range(0, len(record.bases), length):
            if len(bases := record.bases[start : start + length]) >= _SHORTEST and bases.strip(b"N"):
                heapq.heappush(chosen, (rng.random(), bases))
                total += len(bases)
            while total > most_bases:
                total -= len(heapq.heappop(chosen)[1])
    if not chosen:
        raise ValueError(f"{path} has no sequence of {_SHORTEST} bases or more to calibrate on")
    return [tokens.as_tensor(bases, torch.device("cpu"))[None] for _, bases in chosen]


def quantize(
    model: Evo2, path: Path, most_bases: int, method: str | None, progress: Callable[[str, int, int], None]
) -> None:
    if kind := compression.kind_of(model):
        raise ValueError(f"the model holds weights in {kind}, and to calibrate those would lose twice")
    compression.require_sizes(model.config, "weights='nvfp4'")
    batches = windows(path, most_bases, model.config.context)
    quantize_model(model, calibration=batches, method=method, progress=progress)
