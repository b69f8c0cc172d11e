"""Index arithmetic for sequences packed along the time axis, without reading the boundaries back."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad


class Packing:
    def __init__(self, cu_seqlens: Tensor, length: int) -> None:
        # Bad boundaries on a GPU cannot be refused, so they are made harmless.
        inner = cu_seqlens[1:-1].long().clamp(0, length).cummax(0).values
        self.count = len(cu_seqlens) - 1
        self.starts = pad(inner, (1, 0))
        self.ends = pad(inner, (0, 1), value=length)
        time = torch.arange(length, device=cu_seqlens.device)
        self.sequence = torch.searchsorted(self.ends, time, right=True)
        self.position = time - self.starts[self.sequence]

    def spread(self, starts: Tensor) -> Tensor:
        """Return each token's place once the sequences are moved to begin at `starts`."""
        return starts[self.sequence] + self.position

    def with_histories(self, x: Tensor, state: Tensor | None, history: int) -> tuple[Tensor, Tensor, Tensor]:
        """Put each sequence's `history` steps of state before it.

        Returns that signal, each token's place in it once the first history is dropped, and the final states.
        """
        gaps = history * torch.arange(self.count, device=x.device)
        slots = torch.arange(history, device=x.device)
        places = self.spread(self.starts + gaps)
        extended = x.new_zeros(*x.shape[:-1], x.shape[-1] + history * self.count).index_copy(-1, places + history, x)
        if state is not None:
            state_places = ((self.starts + gaps)[:, None] + slots).flatten()
            extended = extended.index_copy(-1, state_places, state.movedim(0, -2).flatten(-2)[None])
        return extended, places, extended[0][..., (self.ends + gaps)[:, None] + slots].movedim(-2, 0)
