"""Put the fast loop behind a model's `generate`. transformers still reads the arguments, and runs what we decline."""

from __future__ import annotations

import logging
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.generation import loop, release
from ridgeline.integrations import versions
from ridgeline.integrations.generate import decoding, options, support
from ridgeline.integrations.generate.options import Declined

_log = logging.getLogger("ridgeline")


def _fast_loop(
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_keywords: Any,
) -> Tensor:
    """transformers calls this in place of its own loop. Nothing has been streamed or drawn when it declines."""
    request = options.request(input_ids, logits_processor, stopping_criteria, generation_config, model_keywords)
    longest = max(map(len, request.prompts))
    if reason := decoding.why_rotary_changes(model, longest, longest + request.max_new_tokens):
        raise Declined(reason)
    pad = options.pad_token(generation_config)
    if streamer is not None:
        streamer.put(input_ids.cpu())
        request = options.streaming(request, streamer, pad)
    decoder = decoding.decoder(generation_config.prefill_chunk_size)
    tokens, _ = loop.run(model, decoder, request, captures=True, settings=repr(vars(model.config)))
    if streamer is not None:
        streamer.end()
    new = nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=pad)
    return torch.cat([input_ids, new.to(input_ids.device)], 1)


class Generate:
    """An instance's replacement `generate`. Pickled models name this class, so it may not move.

    Attributes:
        fallback: Why the last call took transformers' loop, or None.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.fallback: str | None = None

    @property
    def __wrapped__(self) -> Any:
        """The class's own, whose signature this has."""
        return type(self.model).generate.__get__(self.model)  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self.fallback = support.why_unsupported(self.model) or options.why_unsupported(self.model, args, keywords)
        if self.fallback is None:
            # transformers would send the streamer the prompt before it is known which loop runs.
            others = {name: value for name, value in keywords.items() if name not in ("streamer", "custom_generate")}
            try:
                return self.__wrapped__(*args, **others, custom_generate=partial(_fast_loop, keywords.get("streamer")))
            except Declined as declined:
                self.fallback = str(declined)
        _log.info("generate takes transformers' loop: %s", self.fallback)
        return self.__wrapped__(*args, **keywords)


def install(model: nn.Module) -> str | None:
    """Return what to report, or None if this is not a model that the loop knows."""
    if not support.is_known(model):
        return None
    if reason := versions.why_too_old(sys.modules["transformers"]):
        return f"transformers' loop, since the fast one {reason}"
    if not isinstance(vars(model).setdefault("generate", Generate(model)), Generate):
        return "transformers' loop, since something else has replaced generate"
    reason = support.why_unsupported(model)
    return "the fast loop" if reason is None else f"transformers' loop for now, since {reason}"


def uninstall(model: nn.Module) -> None:
    if isinstance(vars(model).get("generate"), Generate):
        del vars(model)["generate"]
        release(model)
