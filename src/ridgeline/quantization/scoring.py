"""Compare a quantised language model with its original on a text."""

from __future__ import annotations

import codecs
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.quantization.streaming import streamed

_CPU = torch.device("cpu")
_WINDOW = 2048
_ROWS = 256  # of logits, in float32 at once


class Scores(NamedTuple):
    tokens: int  # that were predicted
    perplexity_before: float
    perplexity_after: float
    kl_divergence: float  # from the original's predictions, in nats a token


def read_text(path: Path) -> str:
    """Read UTF-8, or what a byte order mark names, with any line endings."""
    data = path.read_bytes()
    marks = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
    encoding = next((name for name, starts in marks.items() if data.startswith(starts)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not text or is UTF-16 without a mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def window_of(model: Any, most: int) -> int:
    return min(getattr(model.config.get_text_config(), "max_position_embeddings", None) or most, most)


def _logits(model: Any, tokens: Tensor) -> Tensor:
    with streamed(model, tokens.device):
        return model(input_ids=tokens[None], use_cache=False).logits[0]


@torch.no_grad()
def compare(
    original: Any,
    quantised: Any,
    tokens: Tensor,
    progress: Callable[[str, int, int], None],
    device: torch.device = _CPU,
) -> Scores:
    """Predict every token but the first, in windows that each start afresh.

    The models stay where they lie, and `device` holds one block of one of them at a time.
    """
    window = window_of(original, _WINDOW)
    count, totals = len(tokens) - 1, torch.zeros(3, dtype=torch.float64)
    for first in range(0, count, window):
        progress("scoring", first, count)
        part = tokens[first : first + window + 1].to(device)
        logits = [_logits(model, part[:-1]).split(_ROWS) for model in (original, quantised)]
        for *pair, targets in zip(*logits, part[1:].split(_ROWS), strict=True):
            before, after = (each.float().log_softmax(-1) for each in pair)
            losses = [torch.nn.functional.nll_loss(each, targets, reduction="sum") for each in (before, after)]
            divergence = torch.nn.functional.kl_div(after, before, reduction="sum", log_target=True)
            totals += torch.stack([*losses, divergence]).cpu()
        del logits, pair  # before the next window's are made
    loss_before, loss_after, mean_divergence = (totals / count).tolist()
    return Scores(count, math.exp(loss_before), math.exp(loss_after), mean_divergence)
