"""Check a call to generate, and hand it to the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ridgeline.generation import Sampling, loop
from ridgeline.models.evo2 import decoding, passes, tokens
from ridgeline.models.evo2.config import VOCABULARY
from ridgeline.models.evo2.model import Network
from ridgeline.runtime.checks import integer


class Generation(NamedTuple):
    """What `Evo2.generate` returns.

    Attributes:
        sequences: The new bases, without the prompts.
        log_probs: Theirs, as float32 `(prompts, max_new_tokens)` on the CPU. They are the model's own, before
            temperature or any other option.
    """

    sequences: list[str]
    log_probs: Tensor


def require_room(context: int, name: str, length: int, new_tokens: int) -> None:
    if length + integer("max_new_tokens", new_tokens, 1) > context:
        raise ValueError(
            f"{name} has {length:,} bases, and with {new_tokens:,} new ones that is more than the {context:,} "
            "that the model was trained on"
        )


def _tell(on_bases: Callable[[list[str]], None], drawn: list[Any]) -> None:
    on_bases(list(tokens.decode(drawn)))


def request(
    model: Network,
    prompts: Iterable[str],
    max_new_tokens: int,
    sampling: Sampling,
    seed: int | None = None,
    alphabet: str | None = None,
    on_bases: Callable[[list[str]], None] | None = None,
) -> loop.Request:
    encoded = tokens.encode_all(prompts, 1, "prompt")
    for i, prompt in enumerate(encoded):
        require_room(model.config.context, f"prompt {i}", len(prompt), max_new_tokens)
    return loop.Request(
        [list(prompt) for prompt in encoded],
        max_new_tokens,
        sampling,
        seed,
        banned_tokens=() if alphabet is None else set(range(VOCABULARY)) - set(tokens.encode("alphabet", alphabet, 1)),
        on_tokens=None if on_bases is None else partial(_tell, on_bases),
    )


def run(model: Network, checked: loop.Request, chunk_size: int | None) -> list[list[Tensor]]:
    is_plain = decoding.is_plain(model) and not loop.is_watched()
    decoder = (decoding.fused if is_plain else decoding.by_modules)(passes.chunk_size(model, chunk_size))
    return loop.run(model, decoder, checked, captures=is_plain)
