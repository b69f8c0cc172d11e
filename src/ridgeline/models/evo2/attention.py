"""Causal attention with rotary positions, on PyTorch's kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ridgeline.models.evo2.cache import Span
from ridgeline.models.evo2.config import Config
from ridgeline.ops.attention.api import rotary

# cuDNN is far faster than flash attention on Hopper, but plans anew for each length. That pays only for a long
# sequence, or for a round length, which will come again.
_LONG, _ROUND = 2**14, 2**10
_USUAL = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are (batch, length, heads, dim). The queries belong to the last of the keys."""
    queries, keys = q.shape[1], k.shape[1]
    options: dict[str, Any] = {"is_causal": queries == keys}
    if 1 < queries < keys:
        from torch.nn.attention.bias import causal_lower_right  # which imports the compiler, and that takes a second

        options["attn_mask"] = causal_lower_right(queries, keys)
    suits_cudnn = q.is_cuda and queries == keys and (keys >= _LONG or keys % _ROUND == 0)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_USUAL] if suits_cudnn else _USUAL, set_priority=True):
        return nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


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
        return self.out_proj(self._attend(x, span).flatten(2) if span.attended is None else span.attended)

    def _attend(self, x: Tensor, span: Span) -> Tensor:
        qk, v = self.Wqkv(x).unflatten(2, (3 * self.heads, -1)).split(2 * self.heads, 2)
        q, k = self.rotary_emb(qk, span).chunk(2, 2)
        if span.remember is not None:
            k, v = span.remember(self.index, k, v)
        elif span.states is not None:
            # With no past this still copies, so that the cache does not keep the queries alive.
            past_k, past_v = span.states.get(self.index, (k[:, :0], v[:, :0]))
            k, v = span.states[self.index] = torch.cat([past_k, k], 1), torch.cat([past_v, v], 1)
        if span.lengths is not None:
            sequences = zip(*(each.split(span.lengths, 1) for each in (q, k, v)), strict=True)
            return torch.cat([attend(*sequence) for sequence in sequences if sequence[0].numel()], 1)
        return attend(q, k, v)
