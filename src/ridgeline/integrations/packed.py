"""Bring the boundaries of a packed batch from a transformers model's arguments to its Mamba mixers.

These models drop such arguments on the way. Only `attention_mask` reaches the mixers, under gradient checkpointing
too, so the boundaries travel in its place. `Mamba2Model` alone reads that itself, and passes keywords on.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ridgeline.integrations import mamba2
from ridgeline.runtime import checks

MODELS = (
    "transformers.models.mamba.modeling_mamba.MambaModel",
    "transformers.models.mamba.modeling_mamba.MambaForCausalLM",
    "transformers.models.falcon_mamba.modeling_falcon_mamba.FalconMambaModel",
    "transformers.models.falcon_mamba.modeling_falcon_mamba.FalconMambaForCausalLM",
    "transformers.models.jamba.modeling_jamba.JambaModel",
    "transformers.models.mamba2.modeling_mamba2.Mamba2ForCausalLM",
    *mamba2.classes("Model"),
)
KEYWORD = "ridgeline_boundaries"
_KEYWORDS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx", "position_ids")  # the first that is given decides
_CACHES = ("cache", "cache_params", "past_key_values")
NO_CACHE = "a cache holds one text a row, and this batch is packed; pass use_cache=False and no cache"


class Boundaries(NamedTuple):
    """Stands in for a mixer's `attention_mask`."""

    cu_seqlens: Tensor  # over all rows, laid end to end


def _position_starts(positions: Tensor, is_real: Tensor) -> Tensor:
    """Mark the tokens whose position does not follow the last real token's, whether padding is counted or not."""
    time = torch.arange(positions.shape[1], device=positions.device)
    previous = pad(torch.where(is_real, time, -1).cummax(1).values, (1, -1), value=-1)
    step = positions - positions.gather(1, previous.clamp(min=0))
    return is_real & (previous >= 0) & (step != 1) & (step != time - previous)


def _starts(name: str, value: Tensor, is_real: Tensor) -> Tensor:
    """Mark the first token of each text but a row's first."""
    batch, length = is_real.shape
    if name.startswith("cu_"):
        checks.sequences(value, is_real, length)
        return torch.isin(torch.arange(length, device=value.device), value[value > 0])[None]
    value = value.expand(batch, -1) if value.dim() == 2 and len(value) == 1 else value
    checks.per_row_integers(name, value, is_real, length)
    return pad(value.diff() != 0, (1, 0)) if name == "seq_idx" else _position_starts(value, is_real)


def find(keywords: Mapping[str, Any], tokens: Tensor, mask: Any, has_cache: bool) -> Boundaries | None:
    """Return the boundaries of the texts in a (batch, length, ...) input, or None if each row holds only one.

    Padding ends a text, so that the mixers and attention need no mask beside the boundaries.
    """
    given, (batch, length) = [name for name in _KEYWORDS if keywords.get(name) is not None], tokens.shape[:2]
    if not given or length <= 1:
        return None
    name = given[0]
    value = checks.require_tensor(name, keywords[name]).to(tokens.device)
    is_padded = isinstance(mask, Tensor) and mask.dim() == 2
    if name.startswith("cu_") and not is_padded:  # nothing has to be read back
        return Boundaries(value) if checks.sequences(value, tokens, length) > 1 else None

    is_real = torch.ones(batch, length, dtype=torch.bool, device=tokens.device)
    if is_padded:  # generation may pass the mask of the whole text
        is_real = is_real & (mask[:, -length:].to(tokens.device) != 0)
    starts = _starts(name, value, is_real)
    if not torch.compiler.is_compiling():
        if not starts.any():
            return None
    elif has_cache:  # a graph cannot branch on the answer
        torch._check(starts.sum().item() == 0, lambda: NO_CACHE)
        return None
    starts = pad(starts[:, 1:] | is_real.diff(), (1, 0), value=True).flatten()
    inner = starts[1:].nonzero()[:, 0] + 1
    return Boundaries(torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), batch * length)]))


def _carrying(model: Any, boundaries: Boundaries) -> dict[str, Any]:
    if model.config.model_type == "mamba2" and model.base_model is model:
        return {"attention_mask": None, KEYWORD: boundaries}
    return {"attention_mask": boundaries}


def _for_hybrid(model: Any, boundaries: Boundaries, tokens: Tensor, mask: Any) -> dict[str, Any]:
    """Return the arguments that keep the texts apart in attention too, whichever implementation it has."""
    (batch, length), cu_seqlens = tokens.shape[:2], boundaries.cu_seqlens.int()
    time = torch.arange(batch * length, dtype=torch.int32, device=tokens.device)
    positions = (time - cu_seqlens[torch.searchsorted(cu_seqlens, time, right=True) - 1]).view(batch, length).long()
    if isinstance(mask, dict):
        mask = mask["full_attention"]
    elif mask is None or mask.dim() == 2:
        embeddings = torch.empty(batch, length, 0, dtype=model.dtype, device=tokens.device)  # for its shape and dtype
        mask = sys.modules["transformers.masking_utils"].create_causal_mask(
            model.config, embeddings, None, None, positions
        )
    return {
        "attention_mask": {"full_attention": mask, "linear_attention": boundaries},
        "position_ids": positions,
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), cu_seqlens),
        **dict.fromkeys(("max_length_q", "max_length_k"), length),
    }


class ModelForward:
    """A model's `forward`, which first looks for packing.

    It is no hook, since PEFT calls `forward` directly. Pickled models name this class, so it may not move.

    Args:
        inner: What the instance held in place of its class's `forward`, if anything.
        obstacle: Why a packed batch has to be refused, if it has to.
    """

    def __init__(self, module: nn.Module, inner: Callable[..., Any] | None, obstacle: str | None) -> None:
        self.module, self.inner, self.obstacle = module, inner, obstacle

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` choose what to pass by it."""
        return inspect.signature(MethodType(type(self.module).forward, self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = kwargs
        if args:
            names = ["input_ids"] if len(args) == 1 else list(self.__signature__.parameters)
            named = {**dict(zip(names, args, strict=False)), **kwargs}  # PyTorch 2.7 cannot compile a dict's |
        if changes := self._changes(named):
            args, kwargs = (), {**named, **changes}
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _changes(self, named: dict[str, Any]) -> dict[str, Any]:
        model: Any = self.module
        tokens = named.get("inputs_embeds") if named.get("input_ids") is None else named["input_ids"]
        mask, use_cache = named.get("attention_mask"), named.get("use_cache")
        if tokens is None:
            return {}
        if isinstance(mask, Boundaries):
            return _carrying(model, mask)
        asks_for_cache = bool(use_cache) or any(named.get(name) is not None for name in _CACHES)
        gets_cache = asks_for_cache or (use_cache is None and model.config.use_cache and not model.training)
        boundaries = find(named, tokens, mask.get("linear_attention") if isinstance(mask, dict) else mask, gets_cache)
        if boundaries is None:
            return {}
        if self.obstacle is not None:
            raise ValueError(f"this batch is packed, and {self.obstacle}, so its texts would mix; pad them instead")
        if asks_for_cache:
            raise ValueError(NO_CACHE)
        if model.config.model_type in ("mamba", "falcon_mamba", "mamba2"):
            return {**_carrying(model, boundaries), "use_cache": False}
        return {**_for_hybrid(model, boundaries, tokens, mask), "use_cache": False}
