"""Choose each row's next token on the device. Nothing here synchronises, so a CUDA graph can hold it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.runtime.checks import integer


def _require_within(name: str, value: float, most: float, allows_zero: bool) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (0 <= value <= most and math.isfinite(value)) or (value == 0 and not allows_zero):
        lower, upper = (
            "0 or more" if allows_zero else "more than 0",
            "finite" if most == math.inf else f"at most {most}",
        )
        raise ValueError(f"{name} is {value}, expected {lower}, and {upper}")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is drawn. The options apply in this order, and mean what they do in transformers.

    Attributes:
        repetition_penalty: Divides the positive logits of tokens that a row holds, and multiplies the negative ones.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: Keeps so many of the likeliest tokens, and those that tie with the last. 0 keeps all, and 1 is greedy.
        top_p: Drops the least likely tokens whose probabilities add up to at most `1 - top_p`.
        min_p: Drops tokens that are less likely than this share of the likeliest.
    """

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        _require_within("repetition_penalty", self.repetition_penalty, math.inf, allows_zero=False)
        _require_within("temperature", self.temperature, math.inf, allows_zero=True)
        integer("top_k", self.top_k, 0)
        _require_within("top_p", self.top_p, 1, allows_zero=True)
        _require_within("min_p", self.min_p, 1, allows_zero=True)


def probabilities(scores: Tensor, sampling: Sampling) -> Tensor:
    if sampling.temperature != 1:
        scores = scores / sampling.temperature
    if 0 < sampling.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ascending, order = scores.sort()
        is_dropped = ascending.softmax(1).cumsum(1) <= 1 - sampling.top_p
        is_dropped[:, -1].fill_(False)
        scores = scores.masked_fill(is_dropped.scatter(1, order, is_dropped), -math.inf)
    if sampling.min_p > 0:
        shares = scores.softmax(1)
        scores = scores.masked_fill(shares < sampling.min_p * shares.amax(1, keepdim=True), -math.inf)
    return scores.softmax(1)


class Recipe(NamedTuple):
    """All that decides which kernels a sampler launches."""

    sampling: Sampling
    is_seeded: bool
    bans: bool
    wants_log_probs: bool
    wants_logits: bool


class Sampler:
    """Its tensors stay where they are, so that a captured step serves later calls.

    Attributes:
        results: Each row's token; its log-probability if that is wanted, or else some score that is NaN if a logit
            was; and the logits if they are wanted.
    """

    def __init__(self, recipe: Recipe, logits: Tensor) -> None:
        self.recipe, rows = recipe, len(logits)
        self.results = [logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=torch.float32)]
        if recipe.wants_logits:
            self.results.append(logits.new_empty(logits.shape, dtype=torch.float32))
        self.generator = torch.Generator(logits.device) if recipe.is_seeded else None
        self._is_banned = logits.new_zeros(logits.shape[1], dtype=torch.bool)
        penalises = recipe.sampling.repetition_penalty != 1
        self._is_seen = logits.new_zeros(logits.shape, dtype=torch.bool) if penalises else None

    def start(self, histories: Sequence[Sequence[int]], seed: int | None) -> None:
        if self.generator is not None and seed is not None:
            self.generator.manual_seed(seed)
        if self._is_seen is not None:
            self._is_seen.copy_(torch.stack([self._mask(history) for history in histories]))

    def ban(self, tokens: Collection[int]) -> None:
        self._is_banned.copy_(self._mask(tokens))

    def _mask(self, tokens: Collection[int]) -> Tensor:
        """A token that has no logit cannot be drawn anyway."""
        known = [token for token in set(tokens) if 0 <= token < len(self._is_banned)]
        mask = torch.zeros_like(self._is_banned, device="cpu")
        return mask.index_fill_(0, torch.tensor(known, dtype=torch.int64, device="cpu"), True)

    def __call__(self, logits: Tensor) -> None:
        sampling, (tokens, values, *kept) = self.recipe.sampling, self.results
        scores = logits = logits.float()
        if self._is_seen is not None:
            penalty = sampling.repetition_penalty
            scores = torch.where(self._is_seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        if self.recipe.bans:
            scores = scores.masked_fill(self._is_banned, -math.inf)
        if sampling.temperature != 0 and sampling.top_k != 1:
            # The exponential race, by which torch.multinomial draws too, so a seed gives transformers' tokens.
            shares = probabilities(scores, sampling)
            scores = shares / torch.empty_like(shares).exponential_(generator=self.generator)
        torch.max(scores, 1, out=(values, tokens))
        if self.recipe.wants_log_probs:
            log_probs = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
            torch.where(values.isnan(), values, log_probs, out=values)
        if self._is_seen is not None:
            self._is_seen.scatter_(1, tokens[:, None], True)
        for copy in kept:
            copy.copy_(logits)
