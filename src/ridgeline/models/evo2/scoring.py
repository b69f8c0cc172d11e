"""Log-likelihoods of sequences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from ridgeline.models.evo2 import passes
from ridgeline.models.evo2.model import Network
from ridgeline.runtime.checks import integer


def log_probs_of(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, targets[..., None])[..., 0]


def require_context(model: Network, sequences: Sequence[bytes], remedy: str) -> None:
    for i, sequence in enumerate(sequences):
        if len(sequence) > (context := model.config.context):
            raise ValueError(
                f"sequence {i} has {len(sequence):,} bases, and the model was trained on {context:,}; {remedy}"
            )


def _within_the_context(model: Network, sequences: Sequence[bytes], size: int) -> Iterator[Tensor]:
    for lengths, tokens, stream in passes.run(model, sequences, size):
        targets, parts = tokens.roll(-1, 1), passes.chunks(tokens.shape[1], size)
        terms = torch.cat([log_probs_of(model._logits(stream[:, part]), targets[:, part])[0] for part in parts])
        del stream
        yield from (own[:-1] for own in terms.split(lengths))  # a last base predicts nothing of its own sequence


def log_probs(model: Network, sequences: Sequence[bytes], size: int, overlap: int | None) -> Iterator[Tensor]:
    """Yield each sequence's `length - 1` terms. A base is scored in the first window that holds it."""
    context = model.config.context
    if overlap is None:
        require_context(model, sequences, "pass overlap= to score it in overlapping windows")
        yield from _within_the_context(model, sequences, size)
        return
    if integer("overlap", overlap, 1) >= context:
        raise ValueError(f"overlap is {overlap:,}, expected less than the model's context of {context:,}")
    starts = [range(0, max(len(sequence) - overlap, 1), context - overlap) for sequence in sequences]
    windows = [sequence[at : at + context] for sequence, own in zip(sequences, starts, strict=True) for at in own]
    found = _within_the_context(model, windows, size)
    for own in starts:
        first, *later = islice(found, len(own))
        yield torch.cat([first, *(terms[overlap - 1 :] for terms in later)])
