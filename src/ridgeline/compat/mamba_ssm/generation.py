"""`generate`, on Ridgeline's loop."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.generation import Decoder, Sampling, loop


@dataclass
class InferenceParams:
    """Each layer's states by its `layer_idx`, and how many tokens they have seen. The caller counts those."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


@dataclass
class Output:
    sequences: Tensor
    scores: tuple[Tensor, ...] | None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def _logits(model: Any, params: InferenceParams, tokens: Tensor, positions: Tensor | None) -> Tensor:
    logits = model(tokens, position_ids=positions, inference_params=params, num_last_tokens=1).logits[:, -1]
    params.seqlen_offset += tokens.shape[1]
    return logits


def _allocate(model: Any, rows: int, capacity: int) -> InferenceParams:
    return InferenceParams(capacity, rows)


def _prefill(model: Any, params: InferenceParams, prompts: list[list[int]], sources: list[int]) -> Tensor:
    params.seqlen_offset, params.lengths_per_sample = 0, None
    logits = _logits(model, params, torch.tensor([prompts[i] for i in sources], device=loop.device_of(model)), None)
    return logits[[sources.index(i) for i in range(len(prompts))]]


def _step(model: Any, params: InferenceParams, tokens: Tensor, positions: Tensor) -> Tensor:
    params.lengths_per_sample = positions.int()  # which a graph follows, unlike the offset
    return _logits(model, params, tokens[:, None], positions[:, None])


class GenerationMixin:
    """For a module whose `forward` takes `position_ids`, `inference_params` and `num_last_tokens`."""

    def generate(
        self: Any,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        *,
        repetition_penalty: float = 1.0,
        eos_token_id: int | None = None,
        vocab_size: int | None = None,
        cg: bool = False,
        enable_timing: bool = False,
        streamer: Any = None,
    ) -> Any:
        """Return the (batch, length) prompts continued up to `max_length`. `cg` replays each step as a CUDA graph.

        A row that has drawn `eos_token_id` repeats it until all have. In `mamba-ssm` it would write on.
        """
        start, device, filler = time.perf_counter(), input_ids.device, eos_token_id or 0
        if input_ids.dim() != 2 or max_length <= input_ids.shape[1]:
            raise ValueError(f"input_ids has shape {tuple(input_ids.shape)}, expected (batch, less than {max_length})")

        def stream(tokens: list[int | None]) -> None:
            streamer.put(torch.tensor([[filler if token is None else token] for token in tokens]))

        request = loop.Request(
            input_ids.tolist(),
            max_length - input_ids.shape[1],
            Sampling(
                repetition_penalty=repetition_penalty,
                temperature=temperature,
                top_k=max(top_k, 0),
                top_p=top_p or 1.0,
                min_p=min_p,
            ),
            stop_tokens=() if eos_token_id is None else [eos_token_id],
            banned_tokens=() if vocab_size is None else range(vocab_size, _vocabulary(self, input_ids)),
            on_tokens=None if streamer is None else stream,
            wants_log_probs=False,
            wants_logits=output_scores,
        )
        if streamer is not None:
            streamer.put(input_ids.cpu())
        with torch.no_grad():
            tokens, _, *logits = loop.run(
                self, Decoder(_allocate, _prefill, _step), request, cg and not loop.is_watched()
            )
        if streamer is not None:
            streamer.end()
        if enable_timing:
            print(f"{1000 * (time.perf_counter() - start):.0f} ms for the prompt and the new tokens")
        sequences = torch.cat([input_ids, nn.utils.rnn.pad_sequence(tokens, True, filler).to(device)], 1)
        scores = nn.utils.rnn.pad_sequence(logits[0])[..., :vocab_size].to(device).unbind() if logits else None
        return Output(sequences, scores) if return_dict_in_generate else sequences


@torch.no_grad()
def _vocabulary(model: Any, input_ids: Tensor) -> int:
    return model(input_ids[:1, :1]).logits.shape[-1]
