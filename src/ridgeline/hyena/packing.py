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
        self._sequence = torch.searchsorted(self.ends, time, right=True)
        self._position = time - self.starts[self._sequence]

    def spread(self, starts: Tensor) -> Tensor:
        """Return each token's place once the sequences are moved to begin at `starts`."""
        return starts[self._sequence] + self._position
