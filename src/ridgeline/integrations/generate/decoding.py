"""transformers' decoder-only models for the generation loop. Their own forward runs the prompt."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.generation import Decoder
from ridgeline.generation.step import destinations
from ridgeline.integrations.generate import step
from ridgeline.integrations.generate.state import State, new_cache, rotary_kinds

_CHUNK = 2**13  # tokens of a pass, padding included
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


def _rescalings(model: Any) -> Iterator[tuple[str, int]]:
    """Yield each rotary embedding whose frequencies change beyond some length, and that length."""
    for layer_type in rotary_kinds(model):
        parameters = model.config.rope_parameters if layer_type is None else model.config.rope_parameters[layer_type]
        if (kind := parameters["rope_type"]) == "longrope":
            yield kind, parameters["original_max_position_embeddings"]
        elif "dynamic" in kind:
            yield kind, model.base_model.rotary_emb.original_max_seq_len


def why_rotary_changes(model: Any, prompt: int, total: int) -> str | None:
    for kind, length in _rescalings(model):
        if total > length and not (kind == "longrope" and prompt > length):
            return f"the {kind} rotary embedding changes its frequencies after {length:,} tokens"
    return None


def _batches(lengths: list[int], size: int) -> Iterator[list[int]]:
    """Group prompts of similar lengths. One that needs several chunks is alone, so it has no padding."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while waiting:
        count = max(size // lengths[waiting[0]], 1)
        yield waiting[:count]
        waiting = waiting[count:]


def _forward(model: Any, prompts: list[list[int]], size: int) -> tuple[Tensor, Any]:
    """Return the logits after the prompts, and transformers' cache. The first prompt is the longest."""
    longest, accepted = len(prompts[0]), inspect.signature(type(model).forward).parameters
    padded = torch.tensor([[-1] * (longest - len(own)) + own for own in prompts], device=model.device)
    cache, keywords = new_cache(model), {}
    if len(prompts[-1]) < longest:
        keywords["attention_mask"] = mask = (padded >= 0).long()
        if "position_ids" in accepted:
            keywords["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    keywords[next(name for name in _CACHE_KEYWORDS if name in accepted)] = cache
    for chunk in padded.clamp(min=0).split(size, 1):
        logits = model(input_ids=chunk, use_cache=True, logits_to_keep=1, return_dict=True, **keywords).logits
    return logits[:, -1], cache


def _prefill(size: int, model: Any, state: State, prompts: list[list[int]], sources: list[int]) -> Tensor:
    lengths, targets = [len(prompt) for prompt in prompts], destinations(sources, model.device)
    # A pass has the frequencies of its longest prompt, so the prompts share one if any of them changes those.
    unscaled = min((length for _, length in _rescalings(model)), default=None)
    is_rescaled = unscaled is not None and max(lengths) > unscaled
    size = len(lengths) * max(lengths) if is_rescaled else size
    ends: dict[int, Tensor] = {}
    for batch in _batches(lengths, size):
        logits, cache = _forward(model, [prompts[i] for i in batch], size)
        state.store(cache, [targets[i] for i in batch], [lengths[i] for i in batch])
        ends |= dict(zip(batch, logits, strict=True))
        del cache
    state.derive(model, None if is_rescaled else unscaled)
    return torch.stack([ends[i] for i in range(len(prompts))])


def decoder(chunk_size: int | None) -> Decoder:
    return Decoder(State, partial(_prefill, chunk_size or _CHUNK), step.step)
