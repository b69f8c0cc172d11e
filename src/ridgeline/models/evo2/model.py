"""The network. Its modules have Arc's names, so hooks and layer names carry over."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.models.evo2.attention import Attention
from ridgeline.models.evo2.cache import Evo2Cache, Span
from ridgeline.models.evo2.config import MEDIUM_TAPS, SHORT_TAPS, VOCABULARY, Config
from ridgeline.models.evo2.fp8 import FP8Projection, TokenTable
from ridgeline.nn import HyenaMixer, adapters, layers
from ridgeline.nn.fp8 import rounds_input
from ridgeline.ops.mlp import api as mlp
from ridgeline.ops.mlp.calls import ACTIVATIONS
from ridgeline.ops.norm.api import FP8Rows, rms_norm, rms_norm_fp8, to_fp8
from ridgeline.runtime import checks, torch_private

_TABLE_TOKENS = 4 * VOCABULARY  # from which it pays to project the vocabulary in their place


def require_range(dtype: torch.dtype) -> None:
    checks.float_dtype("dtype", dtype)
    if dtype == torch.float16:
        raise TypeError(
            "Evo 2's residual stream reaches about 1e12, which float16 cannot hold; use bfloat16 or float32"
        )


class Norm(nn.Module):
    """`scale * x / (rms(x) + eps)`. Epsilon is outside the root, so this is not `nn.RMSNorm`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.scale, self.eps = nn.Parameter(torch.empty(config.width)), config.eps

    def forward(self, x: Tensor, residual: Tensor | None = None, *, fp8: bool = False) -> Any:
        return (rms_norm_fp8 if fp8 else rms_norm)(x, self.scale, self.eps, residual=residual, eps_outside=True)


class MLP(nn.Module):
    """`l3(act(l1(x)) * l2(x))`. Only the first block's has an activation."""

    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.activation = "gelu" if index == 0 else "identity"
        self.l1 = nn.Linear(config.width, config.mlp_width, bias=False)
        self.l2 = nn.Linear(config.width, config.mlp_width, bias=False)
        self.l3 = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor | FP8Rows) -> Tensor:
        if isinstance(x, FP8Rows):
            return self.l3(to_fp8(self.l1(x), self.l2(x)))
        own = self.l1, self.l2, self.l3
        if (found := layers.matrices(*own)) is not None:
            return mlp.run(x, found[0], found[1], found[2], ACTIVATIONS.index(self.activation), False)
        if (y := adapters.mlp(x, own, self.activation, False)) is not None:
            return y
        gate, up = (adapters.linear(layer, x) for layer in own[:2])  # a layer has a hook, or 8-bit weights
        return adapters.linear(self.l3, (nn.functional.gelu(gate) if self.activation == "gelu" else gate) * up)

    def added_to(self, stream: Tensor, x: Tensor | FP8Rows) -> Tensor:
        """Return `stream + self(x)`. It may overwrite `stream`, which saves a pass over it."""
        is_unseen = not (torch.is_grad_enabled() or layers.has_hooks(self) or torch_private.is_any_autocast_enabled())
        found = layers.matrices(self.l1, self.l2, self.l3) if is_unseen and torch_private.is_eager() else None
        if found is None or isinstance(x, FP8Rows) or found[2].is_packed or found[2].bias is not None:
            return stream + self(x)
        return mlp.add_to(stream, x, found[0], found[1], found[2], ACTIVATIONS.index(self.activation))


class Block(nn.Module):
    """`x += mixer(pre_norm(x))`, and then `x += mlp(post_norm(x))`."""

    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.index = index
        self.pre_norm, self.post_norm, self.mlp = Norm(config), Norm(config), MLP(config, index)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def mix(self, x: Tensor, span: Span) -> Tensor:
        """Return `mixer(pre_norm(x))`."""
        raise NotImplementedError

    def normed(self, x: Tensor) -> Any:
        return self.pre_norm(x, fp8=self.passes_fp8(self.first_projection))

    @property
    def first_projection(self) -> nn.Module:
        raise NotImplementedError

    def passes_fp8(self, *receivers: nn.Module) -> bool:
        """Whether a norm may hand these layers its result in FP8. A hook or an adapter would expect a plain tensor."""
        if not all(map(rounds_input, receivers)) or torch_private.may_have_global_hooks():
            return False
        return not any(layers.has_hooks(module) for module in self.modules() if module is not self)

    def forward(self, x: Tensor, span: Span) -> Tensor:
        if {x.device, span.tokens.device} != {(device := self.device)}:  # the model is spread over several
            x, span = x.to(device), span.to(device)
        mixed = self.mix(x, span)
        if layers.has_hooks(self.post_norm) or type(self.mlp) is not MLP:  # hooks expect the sum, and one result
            x = x + mixed
            return x + self.mlp(self.post_norm(x))
        normed, x = self.post_norm(mixed, x, fp8=self.passes_fp8(*self.mlp.children()))
        return self.mlp.added_to(x, normed)


class AttentionBlock(Block):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__(config, index)
        self.inner_mha_cls = Attention(config, index)

    @property
    def first_projection(self) -> nn.Module:
        return self.inner_mha_cls.Wqkv

    def mix(self, x: Tensor, span: Span) -> Tensor:
        return self.inner_mha_cls(self.normed(x), span)


class HyenaBlock(Block):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__(config, index)
        width, kind = config.width, config.layers[index]
        self.projections: nn.Module
        if config.fp8:
            self.projections = TokenTable(width) if index == 0 else FP8Projection(width)
        else:
            self.projections = nn.Linear(width, 3 * width, bias=False)
        if kind == "short":
            self.filter = HyenaMixer(width, taps=SHORT_TAPS, groups=config.short_groups, skip=False)
        elif kind == "medium":
            self.filter = HyenaMixer(width, taps=MEDIUM_TAPS, groups=config.medium_groups)
        else:
            self.filter = HyenaMixer(width, modes=config.modes)
        self.out_filter_dense = nn.Linear(width, width)

    @property
    def first_projection(self) -> nn.Module:
        return self.projections

    def _project(self, x: Tensor, span: Span) -> Tensor:
        if isinstance(self.projections, TokenTable):
            return self.projections(self.normed(x), span.tokens)
        if self.index == 0 and span.embeddings is not None:  # it sees only the token, so each is projected once
            return nn.functional.embedding(span.tokens, self.projections(self.normed(span.embeddings)))
        return adapters.linear(self.projections, self.normed(x))

    def mix(self, x: Tensor, span: Span) -> Tensor:
        z = self._project(x, span)
        if span.states is None:
            y = self.filter(z, cu_seqlens=span.cu_seqlens)
        else:
            state = span.states.get(self.index)
            y, span.states[self.index] = self.filter(
                z, initial_state=state, return_final_state=True, cu_seqlens=span.cu_seqlens
            )
        return adapters.linear(self.out_filter_dense, y)


class Network(nn.Module):
    _keep_dense = ("blocks.0",)  # for `quantize_model`; `compression` has the reason

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding_layer = nn.Embedding.from_pretrained(torch.empty(VOCABULARY, config.width))
        kinds = [AttentionBlock if kind == "attention" else HyenaBlock for kind in config.layers]
        self.blocks = nn.ModuleList(kind(config, index) for index, kind in enumerate(kinds))
        self.norm = Norm(config)

    @property
    def device(self) -> torch.device:
        """Where the weights are, or the first of them. Tokens go there, and results come from there."""
        return self.embedding_layer.weight.device

    def forward(self, tokens: Tensor, *, cu_seqlens: Tensor | None = None, cache: Evo2Cache | None = None) -> Tensor:
        """Return the logits of each token's successor, `(batch, length, 512)`.

        Args:
            tokens: `(batch, length)` integers. A token is a byte, so `A` is 65.
            cu_seqlens: Boundaries of sequences packed into a batch of 1. They are read back from the GPU, once.
            cache: Holds the tokens before these, and receives these.
        """
        span = self._span(tokens, cu_seqlens, cache)
        logits = self._logits(self._stream(span))
        if cache is not None and span.states is not None:  # only now, so that a call that fails leaves it as it was
            cache._states, cache._batch, cache.length = span.states, len(tokens), span.start + tokens.shape[1]
        return logits

    def _span(self, tokens: Tensor, cu_seqlens: Tensor | None, cache: Evo2Cache | None) -> Span:
        checks.require_beside("tokens", tokens, self.embedding_layer.weight)
        if tokens.dtype not in (torch.uint8, torch.int32, torch.int64):
            raise TypeError(f"tokens has dtype {tokens.dtype}, expected uint8, int32 or int64")
        if tokens.dim() != 2 or tokens.numel() == 0:
            raise ValueError(f"tokens has shape {tuple(tokens.shape)}, expected (batch, length), neither of them 0")
        span, length = Span(tokens.long()), tokens.shape[1]
        if cache is not None:
            if cu_seqlens is not None:
                raise ValueError("a cache holds one sequence a row, so it cannot go with cu_seqlens")
            if cache._batch not in (None, len(tokens)):
                raise ValueError(f"tokens has {len(tokens)} rows, expected the cache's {cache._batch}")
            span.start, span.states = cache.length, dict(cache._states)
        if cu_seqlens is not None:
            bounds = checks.require_tensor("cu_seqlens", cu_seqlens).cpu()
            checks.sequences(bounds, torch.empty(len(tokens), 0, device="cpu"), length)
            span.cu_seqlens, span.lengths = cu_seqlens.to(tokens.device), [b - a for a, b in pairwise(bounds.tolist())]
        longest = span.start + max(span.lengths or [length])
        if longest > self.config.context:
            raise ValueError(f"a sequence has {longest:,} tokens, and the model was trained on {self.config.context:,}")
        return span

    def _embed(self, tokens: Tensor) -> Tensor:
        kind = tokens.device.type
        require_range(self.embedding_layer.weight.dtype)
        if kind != "meta" and torch.is_autocast_enabled(kind):
            require_range(torch.get_autocast_dtype(kind))
        attending = (block.inner_mha_cls for block in self.blocks if isinstance(block, AttentionBlock))
        if any(attention.rotary_emb.inv_freq.dtype == torch.bfloat16 for attention in attending):
            raise TypeError("a cast has rounded the float32 poles and frequencies; load it with dtype= instead")
        return self.embedding_layer(tokens)

    def _starts_plainly(self) -> bool:
        """Whether nothing sees or changes what passes from the embedding to the first projection."""
        block, plain = self.blocks[0], [nn.Embedding, HyenaBlock, Norm, nn.Linear]
        modules = [self.embedding_layer, block, getattr(block, "pre_norm", None), getattr(block, "projections", None)]
        if torch.is_grad_enabled() or torch_private.may_have_global_hooks() or list(map(type, modules)) != plain:
            return False
        return not any(map(layers.has_hooks, modules))

    def _stream(self, span: Span, depth: int | None = None) -> Tensor:
        """Return the residual stream after so many blocks."""
        x = self._embed(span.tokens)
        if span.tokens.numel() >= _TABLE_TOKENS and self._starts_plainly():
            span = replace(span, embeddings=self.embedding_layer.weight)
        for block in list(self.blocks)[:depth]:
            x = block(x, span)
        return x

    def _logits(self, x: Tensor) -> Tensor:
        return nn.functional.linear(self.norm(x.to(self.device)), self.embedding_layer.weight)
