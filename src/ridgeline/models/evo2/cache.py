"""What the model remembers between calls, and what a block knows of the call that it is in."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


class Evo2Cache:
    """The state after the tokens so far. It starts empty, and each call that is given it adds a chunk of any length.

    Attributes:
        length: The number of tokens so far.
    """

    def __init__(self) -> None:
        self.length = 0
        self._batch: int | None = None
        self._states: dict[int, Any] = {}  # by block. A call replaces the dictionary, and overwrites nothing in it.

    def fork(self) -> Evo2Cache:
        """Return a cache that goes on from here on its own. It shares this one's tensors, so it costs no memory."""
        return copy.copy(self)

    def _branch(self, rows: int) -> Evo2Cache:
        """Return a fork in which each of so many rows goes on from this one's only row."""
        forked = self.fork()
        forked._batch = rows
        forked._states = {i: [x.expand(rows, *x.shape[1:]) for x in state] for i, state in self._states.items()}
        return forked


@dataclass
class Span:
    """The tokens that pass through a block in one call."""

    tokens: Tensor  # (batch, length)
    start: int = 0  # the first one's position
    cu_seqlens: Tensor | None = None
    lengths: list[int] | None = None  # of the packed sequences
    states: dict[int, Any] | None = None  # by block, if they are carried. Each block replaces its own.
    # Takes a block's index and its new keys and values, and returns those to attend to. It stands in for `states`.
    remember: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    embeddings: Tensor | None = None  # of the vocabulary, if block 0's input is those of the tokens
    attended: Tensor | None = None  # the heads' outputs, if they were computed ahead
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # if other ranks hold the rest of the sequence

    def to(self, device: torch.device) -> Span:
        """The result shares `states`."""
        return replace(self, **{name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)})  # type: ignore[arg-type]
