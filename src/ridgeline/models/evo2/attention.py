"""The attention module, with its rotary positions."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ridgeline.models.evo2.cache import Span
from ridgeline.models.evo2.config import Config
from ridgeline.models.evo2.sdpa import attend
from ridgeline.nn import adapters
from ridgeline.ops.attention.api import rotary


def _appended(past: Tensor, new: Tensor) -> Tensor:
    """`torch.cat` is several times slower on such strided heads."""
    both = new.new_empty(len(new), past.shape[1] + new.shape[1], *new.shape[2:])
    both[:, : past.shape[1]], both[:, past.shape[1] :] = past, new
    return both


class Rotary(nn.Module):
    inv_freq: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.position_divisor = config.position_divisor
        self.register_buffer("inv_freq", torch.empty(config.width // config.heads // 2, dtype=torch.float32))

    def forward(self, x: Tensor, span: Span) -> Tensor:
        positions = torch.arange(span.start, span.start + x.shape[1], device=x.device)
        if span.cu_seqlens is not None:
            starts = span.cu_seqlens[:-1].repeat_interleave(span.cu_seqlens.diff(), output_size=x.shape[1])
            positions = positions - starts
        return rotary(x, *self.tables(positions, x.dtype))

    def tables(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        angles = (positions.to(self.inv_freq.dtype) / self.position_divisor)[:, None] * self.inv_freq
        return angles.cos().to(dtype), angles.sin().to(dtype)


class Attention(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.heads, self.index = config.heads, index
        self.Wqkv = nn.Linear(config.width, 3 * config.width, bias=False)  # its rows are (q k v, head, dim)
        self.rotary_emb = Rotary(config)
        self.out_proj = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, span: Span) -> Tensor:
        return adapters.linear(
            self.out_proj, self._attend(x, span).flatten(2) if span.attended is None else span.attended
        )

    def _attend(self, x: Tensor, span: Span) -> Tensor:
        qk, v = adapters.linear(self.Wqkv, x).unflatten(2, (3 * self.heads, -1)).split(2 * self.heads, 2)
        q, k = self.rotary_emb(qk, span).chunk(2, 2)
        if span.remember is not None:
            k, v = span.remember(self.index, k, v)
        elif span.states is not None:
            # With no past this still copies, so that the cache does not keep the queries alive.
            past_k, past_v = span.states.get(self.index, (k[:, :0], v[:, :0]))
            k, v = span.states[self.index] = _appended(past_k, k), _appended(past_v, v)
        if span.lengths is not None:
            sequences = zip(*(each.split(span.lengths, 1) for each in (q, k, v)), strict=True)
            return torch.cat([attend(*sequence) for sequence in sequences if sequence[0].numel()], 1)
        return (span.attend or attend)(q, k, v)
