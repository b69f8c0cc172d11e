"""Translate a call of transformers' `generate` for the loop. What is not known to be honoured is declined."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from ridgeline.generation import Sampling, loop
from ridgeline.integrations.decisions import class_name

_KEYWORDS = {"inputs", "input_ids", "attention_mask", "streamer", "tokenizer"}
_KEYWORDS |= {"generation_config", "logits_processor", "stopping_criteria"}  # which are looked at once they are merged
_MOST_POSITIONAL = 2  # inputs and generation_config
_UNHONOURED = ("return_dict_in_generate", "output_attentions", "output_hidden_states", "token_healing", "is_assistant")
_PROCESSORS = "transformers.generation.logits_process."
_CRITERIA = "transformers.generation.stopping_criteria."
# In the order in which the sampler applies them, each with its attribute and the sampler's.
_OPTIONS = {
    "RepetitionPenaltyLogitsProcessor": ("penalty", "repetition_penalty"),
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}
_BEFORE_BANS = 2  # of those, the ones that give the same whether tokens are banned before them or after


class Declined(Exception):
    """The call has to take transformers' loop."""


def why_unsupported(model: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> str | None:
    """Judge what transformers would not show to a custom loop."""
    if len(args) > _MOST_POSITIONAL:
        return "arguments after generation_config are given by position"
    for name, value in keywords.items():
        is_off = value is None or (name == "synced_gpus" and value is False)
        if not (is_off or name in _KEYWORDS or hasattr(model.generation_config, name)):
            return f"{name} is given"
    if keywords.get("cache_implementation") is not None:  # one kind never reaches a custom loop
        return "cache_implementation is given"
    return None


def _require_plain(config: Any) -> None:
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise Declined(f"the strategy is {mode}")
    for name in _UNHONOURED:
        if getattr(config, name, None):
            raise Declined(f"{name} is on")
    if not config.use_cache or config.cache_implementation not in (None, "dynamic"):
        raise Declined("use_cache is off" if not config.use_cache else "cache_implementation is set")


def _stopping(criteria: Any) -> tuple[int, list[int]]:
    """Return the most tokens in all, and the stop tokens."""
    lengths, stop_tokens = [], []
    for criterion in criteria:
        if (name := class_name(type(criterion))) == f"{_CRITERIA}MaxLengthCriteria":
            lengths.append(criterion.max_length)
        elif name == f"{_CRITERIA}EosTokenCriteria":
            stop_tokens += criterion.eos_token_id.flatten().tolist()
        else:
            raise Declined(f"the stopping criterion {type(criterion).__name__} is not known")
    if not lengths:
        raise Declined("there is no largest length")
    return min(lengths), stop_tokens


def _is_usual(processor: Any) -> bool:
    fills_with_infinity = getattr(processor, "filter_value", -math.inf) == -math.inf
    return fills_with_infinity and getattr(processor, "min_tokens_to_keep", 1) == 1


def _histories(processors: Any, rows: list[list[int]]) -> list[list[int]]:
    """Return what the repetition penalty sees of the prompts. Some releases let it see their padding."""
    given = (getattr(processor, "prompt_ignore_length", None) for processor in processors)
    skips = torch.as_tensor(next((each for each in given if each is not None), 0)).expand(len(rows)).tolist()
    if not all(0 <= skip <= len(rows[0]) for skip in skips):
        raise Declined("the repetition penalty ignores more than the prompt")
    return [row[skip:] for row, skip in zip(rows, skips, strict=True)]


def _processing(processors: Any, stop_tokens: list[int], length: int) -> tuple[dict[str, Any], int]:
    """Return the sampler's options, and the fewest new tokens."""
    found: dict[str, Any] = {}
    fewest, applied = 0, 0
    for processor in processors:
        name = class_name(type(processor)).removeprefix(_PROCESSORS)
        if name in list(_OPTIONS)[applied:] and _is_usual(processor):
            theirs, ours = _OPTIONS[name]
            found[ours], applied = getattr(processor, theirs), list(_OPTIONS).index(name) + 1
        elif (
            name in ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor")
            and applied <= _BEFORE_BANS
            and set(processor.eos_token_id.flatten().tolist()) == set(stop_tokens)
        ):
            is_total = name == "MinLengthLogitsProcessor"
            total = processor.min_length if is_total else processor.prompt_length_to_skip + processor.min_new_tokens
            fewest = max(fewest, total - length)
        else:
            raise Declined(f"the logits processor {type(processor).__name__} is not known, or not in its usual form")
    return found, fewest


def _unpadded(rows: list[list[int]], mask: Tensor | None) -> list[list[int]]:
    if mask is None:
        return rows
    if tuple(mask.shape) != (len(rows), len(rows[0])):
        raise Declined("attention_mask has another shape than the prompts")
    masks = mask.tolist()
    if any(own[-1] != 1 or own != sorted(own) or not set(own) <= {0, 1} for own in masks):
        raise Declined("attention_mask is not padding on the left")
    return [row[own.count(0) :] for row, own in zip(rows, masks, strict=True)]


def request(input_ids: Tensor, processors: Any, criteria: Any, config: Any, keywords: dict[str, Any]) -> loop.Request:
    _require_plain(config)
    most, stop_tokens = _stopping(criteria)
    if input_ids.dim() != 2 or input_ids.numel() == 0 or most <= input_ids.shape[1]:
        raise Declined("there is no prompt, or no room after it")
    if stop_tokens and config._pad_token_tensor is None:
        raise Declined("there is no padding token")
    rows, length = input_ids.tolist(), input_ids.shape[1]
    if min(map(min, rows)) < 0:
        raise Declined("a token is negative")
    found, fewest = _processing(processors, stop_tokens, length)
    return loop.Request(
        _unpadded(rows, keywords.get("attention_mask")),
        most - length,
        Sampling(**found if config.do_sample else found | {"temperature": 0}),
        stop_tokens=stop_tokens,
        min_new_tokens=fewest,
        histories=_histories(processors, rows),
        wants_log_probs=False,
    )


def pad_token(config: Any) -> int:
    """Without one, no row ends before the others."""
    return 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)


def streaming(checked: loop.Request, streamer: Any, pad: int) -> loop.Request:
    def put(tokens: list[int | None]) -> None:
        streamer.put(torch.tensor([pad if token is None else token for token in tokens], device="cpu"))

    return dataclasses.replace(checked, on_tokens=put)
