"""Log-likelihoods of sequences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.models.evo2 import passes
from ridgeline.models.evo2.model import Network
from ridgeline.runtime.checks import integer


class Window(NamedTuple):
    start: int
    stop: int
    repeated: int  # of its terms, which the window before it has scored


def log_probs_of(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, targets[..., None])[..., 0]


def require_context(model: Network, sequences: Sequence[bytes], remedy: str) -> None:
    for i, sequence in enumerate(sequences):
        if len(sequence) > (context := model.config.context):
            raise ValueError(
                f"sequence {i} has {len(sequence):,} bases, and the model was trained on {context:,}; {remedy}"
            )


def within_the_context(
    model: Network, sequences: Sequence[bytes], size: int, progress: passes.Progress
) -> Iterator[Tensor]:
    for lengths, tokens, stream in passes.run(model, sequences, size, None, progress):
        targets, parts = tokens.roll(-1, 1), passes.chunks(tokens.shape[1], size)
        terms = torch.cat([log_probs_of(model._logits(stream[:, part]), targets[:, part])[0] for part in parts])
        del stream
        yield from (own[:-1] for own in terms.split(lengths))  # a last base predicts nothing of its own sequence


def windows(length: int, context: int, overlap: int | None) -> list[Window]:
    """Cover a sequence. A base is scored in the first window that holds it."""
    if overlap is None:
        return [Window(0, length, 0)]
    if integer("overlap", overlap, 1) >= context:
        raise ValueError(f"overlap is {overlap:,}, expected less than the model's context of {context:,}")
    starts = range(0, max(length - overlap, 1), context - overlap)
    return [Window(start, min(start + context, length), overlap - 1 if start else 0) for start in starts]


def log_probs(model: Network, sequences: Sequence[bytes], size: int, overlap: int | None) -> Iterator[Tensor]:
    """Yield each sequence's `length - 1` terms."""
    if overlap is None:
        require_context(model, sequences, "pass overlap= to score it in overlapping windows")
    covers = [windows(len(sequence), model.config.context, overlap) for sequence in sequences]
    pieces = [sequence[start:stop] for sequence, own in zip(sequences, covers, strict=True) for start, stop, _ in own]
    found = within_the_context(model, pieces, size, passes.unheard)
    for own in covers:
        parts = [terms[window.repeated :] for window, terms in zip(own, islice(found, len(own)), strict=True)]
        yield torch.cat(parts) if len(parts) > 1 else parts[0]
