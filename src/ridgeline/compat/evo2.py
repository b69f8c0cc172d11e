"""The `evo2` package's `Evo2`, on Ridgeline's model. Change `from evo2 import Evo2` to import it from here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline import models
from ridgeline.generation import Sampling
from ridgeline.models.evo2 import config, embeddings, generation, tokens

__all__ = ["Evo2"]


class Tokenizer:
    """A token is a byte of UTF-8."""

    eod_id = eos_id = eod = eos = 0
    pad_id = 1
    vocab_size = config.VOCABULARY

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def tokenize_batch(self, text_batch: str | Sequence[str]) -> Any:
        return self.tokenize(text_batch) if isinstance(text_batch, str) else list(map(self.tokenize, text_batch))

    def detokenize(self, token_ids: Iterable[Any]) -> str:
        return tokens.decode(min(int(token), self.vocab_size) for token in token_ids)

    def detokenize_batch(self, token_ids: Any) -> Any:
        is_batch = isinstance(token_ids, (list, Tensor))
        return list(map(self.detokenize, token_ids)) if is_batch else self.detokenize(token_ids)


@dataclass
class _Output:
    sequences: list[str]
    logits: list[Tensor]  # of each batch, as float32 (rows, n_tokens, 512)
    logprobs_mean: list[float]


class _Model(models.Evo2):
    def forward(self, *inputs: Any, **options: Any) -> Any:
        """As in vortex, the logits come with a second result."""
        return super().forward(*inputs, **options), None


class Evo2:
    """Load a released model by its name, or from `local_path`. `use_kernels` changes nothing: they are always on.

    Attributes:
        model: A `ridgeline.models.Evo2`, except that a call returns `(logits, None)`.
        tokenizer: With `tokenize`, `detokenize`, their `_batch` forms, and the special tokens' ids.
    """

    def __init__(self, model_name: str = "evo2_7b", local_path: str | None = None, use_kernels: bool = False) -> None:
        if model_name not in config.RELEASED:
            raise ValueError(f"model_name is {model_name!r}, expected one of {', '.join(config.RELEASED)}")
        self.model = _Model.from_pretrained(local_path or model_name, config=model_name)
        self.tokenizer = Tokenizer()

    @torch.no_grad()
    def forward(
        self, input_ids: Tensor, return_embeddings: bool = False, layer_names: Sequence[str] | None = None
    ) -> tuple[Any, dict[str, Tensor] | None]:
        """Return `(logits, None)`, and the outputs of the named modules or None."""
        if not return_embeddings:
            return self.model(input_ids), None
        found: dict[str, Tensor] = {}

        def keep(name: str, _module: Any, _inputs: Any, output: Any) -> None:
            found[name] = output[0] if isinstance(output, tuple) else output

        with ExitStack() as hooks:
            for name, module in embeddings.named_modules(self.model, layer_names or ()).items():
                hooks.enter_context(module.register_forward_hook(partial(keep, name)))
            return self.model(input_ids), found

    __call__ = forward

    def score_sequences(
        self,
        seqs: Sequence[str],
        batch_size: int = 1,
        prepend_bos: bool = False,
        reduce_method: str = "mean",
        average_reverse_complement: bool = False,
    ) -> list[float]:
        """Return each sequence's log-likelihood. `batch_size` changes nothing, since no sequence is padded."""
        forward = tokens.encode_all(seqs, 1 if prepend_bos else 2)
        strands = [forward, map(tokens.reverse_complement, forward)] if average_reverse_complement else [forward]
        start = bytes([self.tokenizer.eod_id]) if prepend_bos else b""
        scores = [self.model.score([start + each for each in strand], reduce=reduce_method) for strand in strands]  # type: ignore[misc]
        return torch.stack(scores).mean(0).tolist()

    def generate(
        self,
        prompt_seqs: Sequence[str],
        n_tokens: int = 500,
        temperature: float = 1.0,
        top_k: int = 4,
        top_p: float = 1.0,
        batched: bool = True,
        cached_generation: bool = True,
        verbose: int = 1,
        force_prompt_threshold: int | None = None,
    ) -> Any:
        """Return `sequences`, `logits` and `logprobs_mean`. As in evo2, only prompts of one length share a batch.

        `cached_generation` and `force_prompt_threshold` change nothing: there is always a cache, and a long prompt goes
        in chunks.
        """
        sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p or 1.0)  # vortex takes 0 for no limit
        whole, output = generation.request(self.model, prompt_seqs, n_tokens, sampling), _Output([], [], [])
        is_one_batch = batched and len(set(map(len, whole.prompts))) == 1
        for prompts in [whole.prompts] if is_one_batch else [[prompt] for prompt in whole.prompts]:
            drawn, log_probs, logits = generation.run(
                self.model, replace(whole, prompts=prompts, wants_logits=True), None
            )
            output.sequences += [tokens.decode(row.tolist()) for row in drawn]
            output.logits.append(torch.stack(logits).to(self.model.device))
            output.logprobs_mean += [float(row.mean()) for row in log_probs]
        if verbose:
            for prompt, new, score in zip(prompt_seqs, output.sequences, output.logprobs_mean, strict=True):
                print(f'Prompt: "{prompt}",\tOutput: "{new}",\tScore: {score}')
        return output
