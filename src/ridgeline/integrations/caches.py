"""A mixer's convolution and scan on transformers' caches, in the forms that its releases have."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.ops.mamba import api
from ridgeline.ops.mamba.indexed import indexed_conv

# Takes a range of steps, the state before it, and whether transformers would take that token on its own.
Scan = Callable[[slice, Tensor | None, bool], tuple[Tensor, Tensor]]


class LayerCache:
    """One mixer's view of a cache, for one call."""

    def __init__(self, cache: Any, index: int, length: int) -> None:
        self._cache, self._index, self._length = cache, index, length
        self.layer, self.is_warm = cache.layers[self._index], cache.has_previous_state(self._index)
        self.is_in_place = self.is_warm and length == 1 and not self.layer.record_past

    def convolve(self, conv: Any, x: Tensor, activation: str | None, seq_idx: Tensor | None = None) -> Tensor:
        """`x` and the result are (batch, length, channels)."""
        taps, state, weights = conv.kernel_size[0], None, (conv.weight.squeeze(1), conv.bias)
        if self.is_in_place:
            y = api.causal_conv1d_step(x[:, 0], *weights, activation, state=self.layer.conv_states[0])
            if hasattr(self._cache, "increase_count"):
                self._cache.increase_count(self._index, 0)
            return y[:, None]
        if self.is_warm:  # a copy, since the cache is about to change, of as many steps as the taps need
            state = self.layer.conv_states[0]
            state = pad(state, (taps - 1 - state.shape[-1], 0))
        y = indexed_conv(x.mT, *weights, activation, seq_idx, state)
        self._cache.update_conv_state(x.mT, self._index, conv_kernel_size=taps)
        return y.mT

    def scan(self, run: Scan, time_axis: int) -> Tensor:
        state, length = self.layer.recurrent_states[0].clone() if self.is_warm else None, self._length
        # Assisted generation rolls back, and for that the cache wants the states after each of the last few tokens.
        wanted = getattr(self.layer, "recurrent_states_to_keep", 0) if self.layer.record_past else 0
        if not wanted:
            y, state = run(slice(None), state, self.is_warm and length == 1)
            self._cache.update_recurrent_state(state, self._index)
            return y
        ys, states = [], []
        for start, end in pairwise([0, *range(max(length - wanted, 1), length), length]):
            y, state = run(slice(start, end), state, start >= length - wanted)
            ys.append(y)
            states.append(state)
        self._cache.update_recurrent_state(states, self._index)
        return torch.cat(ys, time_axis)
