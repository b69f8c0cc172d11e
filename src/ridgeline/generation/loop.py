"""The loop. The host queues steps ahead of the device, and looks at their tokens only to stream them or to stop."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ridgeline.generation import workspace as workspaces
from ridgeline.generation.sampling import Recipe, Sampler, Sampling
from ridgeline.generation.workspace import Decoder
from ridgeline.runtime import device as devices
from ridgeline.runtime import torch_private
from ridgeline.runtime.checks import integer

_BLOCK = 4  # steps whose tokens the host reads at once, while the GPU runs as many more
_LARGEST_SEED = 2**64 - 1
Listener = Callable[[list[int | None]], None]


class Generated(NamedTuple):
    """A tensor for each prompt, on the CPU. Each ends with its stop token, if it drew one.

    Attributes:
        tokens: The new tokens, as int64.
        log_probs: The model's own, in float32, before temperature or any other option.
    """

    tokens: list[Tensor]
    log_probs: list[Tensor]


@dataclass(frozen=True)
class Request:
    """One call, checked. Ridgeline's own callers have a few more options than `generate`."""

    prompts: list[list[int]]
    max_new_tokens: int
    sampling: Sampling
    seed: int | None = None
    stop_tokens: Collection[int] = ()
    min_new_tokens: int = 0
    banned_tokens: Collection[int] = ()
    on_tokens: Listener | None = None
    histories: Sequence[Sequence[int]] | None = None  # what the repetition penalty has seen, if not the prompts
    wants_log_probs: bool = True
    wants_logits: bool = False

    def __post_init__(self) -> None:
        integer("max_new_tokens", self.max_new_tokens, 1)
        integer("min_new_tokens", self.min_new_tokens, 0)
        if self.seed is not None and integer("seed", self.seed, 0) > _LARGEST_SEED:
            raise ValueError(f"seed is {self.seed}, expected at most {_LARGEST_SEED}")
        if not self.prompts or not all(self.prompts):
            raise ValueError("expected one or more prompts, each of one or more tokens")

    def banned_at_first(self) -> set[int]:
        return {*self.banned_tokens, *(self.stop_tokens if self.min_new_tokens else ())}

    def recipe(self) -> Recipe:
        bans = bool(self.banned_at_first())
        return Recipe(self.sampling, self.seed is not None, bans, self.wants_log_probs, self.wants_logits)


class _Reader:
    """Follows the rows' tokens on the host, a block behind the GPU, so that the GPU never waits."""

    def __init__(self, request: Request, tokens: Tensor) -> None:
        self._request, self._tokens, self._stop_tokens = request, tokens, set(request.stop_tokens)
        self._requested, self._read = 0, 0
        self._pending: list[tuple[Tensor, torch.cuda.Event | None]] = []
        self.lengths: list[int | None] = [None] * tokens.shape[1]  # of the rows that have stopped

    def has_ended(self, steps: int) -> bool:
        """So many steps have been queued."""
        on_gpu, is_last = self._tokens.is_cuda, steps == len(self._tokens)
        if not (self._stop_tokens or self._request.on_tokens) or (on_gpu and steps % _BLOCK and not is_last):
            return is_last
        block = self._tokens[self._requested : steps].to("cpu", non_blocking=on_gpu)
        self._pending.append((block, torch.cuda.current_stream().record_event() if on_gpu else None))
        self._requested = steps
        while len(self._pending) > (1 if on_gpu and not is_last else 0):
            self._take(*self._pending.pop(0))
        return is_last or None not in self.lengths

    def _take(self, block: Tensor, copied: torch.cuda.Event | None) -> None:
        if copied is not None:
            copied.synchronize()
        for tokens in block.tolist():
            if None not in self.lengths:
                return
            self._read += 1
            live = [token if length is None else None for token, length in zip(tokens, self.lengths, strict=True)]
            for row, token in enumerate(live):
                if token in self._stop_tokens:
                    self.lengths[row] = self._read
            if self._request.on_tokens is not None:
                self._request.on_tokens(live)


def _prefill(model: nn.Module, decoder: Decoder, workspace: workspaces.Workspace, request: Request) -> Sampler:
    """Fill the state, and draw each row's first token."""
    distinct: dict[tuple[int, ...], int] = {}
    sources = [distinct.setdefault(tuple(prompt), len(distinct)) for prompt in request.prompts]
    workspace.positions.copy_(torch.tensor([len(prompt) for prompt in request.prompts], device="cpu"))
    logits = decoder.prefill(model, workspace.state, [list(prompt) for prompt in distinct], sources)
    if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != len(distinct):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"prefill returned {found}, expected (prompts, vocabulary) for {len(distinct)} prompts")
    banned = request.banned_at_first()
    if all(token in banned for token in range(logits.shape[1])):
        raise ValueError("every token is banned, so none can be drawn")
    logits = logits if len(distinct) == len(sources) else logits[sources]
    sampler = workspace.sampler(request.recipe(), logits)
    sampler.start(request.histories or request.prompts, request.seed)
    if banned:
        sampler.ban(banned)
    sampler(logits)
    return sampler


def device_of(model: nn.Module) -> torch.device:
    tensor = next(chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def is_watched() -> bool:
    """Whether something outside the model sees or changes each operation, which a replay would pass by."""
    return (
        torch_private.may_have_global_hooks() or torch_private.is_any_autocast_enabled() or not torch_private.is_eager()
    )


@torch.no_grad()
def run(
    model: nn.Module, decoder: Decoder, request: Request, captures: bool, settings: Any = None
) -> list[list[Tensor]]:
    """Return each of `Sampler.results` as a list with a tensor for each row.

    Args:
        settings: Whatever else the step depends on, beside the model's modules.
    """
    device, steps = device_of(model), request.max_new_tokens
    captures = captures and devices.is_nvidia(device)
    tokens = max(map(len, request.prompts)) + steps
    with _on(device), workspaces.borrowed(model, decoder, len(request.prompts), tokens, device, settings) as workspace:
        sampler = _prefill(model, decoder, workspace, request)
        records = [result.new_empty((steps, *result.shape)) for result in sampler.results]
        reader = _Reader(request, records[0])
        for step in range(steps):
            if step and step == request.min_new_tokens and sampler.recipe.bans:
                sampler.ban(request.banned_tokens)
            if step:
                workspace.advance(model, decoder, sampler, captures)
            for record, result in zip(records, sampler.results, strict=True):
                record[step] = result
            if reader.has_ended(step + 1):
                break
        by_row = [record[: step + 1].cpu().transpose(0, 1).contiguous() for record in records]
    found = [[row[:length] for row, length in zip(rows, reader.lengths, strict=True)] for rows in by_row]
    if any(values.isnan().any() for values in found[1]):
        raise RuntimeError("the model gave logits that are NaN or infinite, so no token can be drawn from them")
    return found


def _tokens(name: str, tokens: Any) -> list[int]:
    try:
        found = [operator.index(token) for token in (tokens.tolist() if isinstance(tokens, Tensor) else tokens)]
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, got {tokens!r:.60}") from None
    if min(found, default=0) < 0:
        raise ValueError(f"{name} holds the token {min(found)}, expected none below 0")
    return found


def generate(
    model: nn.Module,
    decoder: Decoder,
    prompts: Iterable[Sequence[int] | Tensor],
    max_new_tokens: int,
    sampling: Sampling | None = None,
    *,
    seed: int | None = None,
    stop_tokens: Collection[int] = (),
    min_new_tokens: int = 0,
    banned_tokens: Collection[int] = (),
    on_tokens: Listener | None = None,
) -> Generated:
    """Continue a batch of prompts, without gradients.

    The state and the graph are kept for the next call, until `release` or the model's end. They are made anew when the
    model's modules, their attributes or their tensors' addresses have changed. With a hook on any module, under
    autocast or off NVIDIA's GPUs, the same steps run without a graph.

    Args:
        prompts: Each is a sequence of tokens, of any length. Equal ones share one prefill.
        sampling: By default the likeliest token is taken.
        seed: Repeats the draws of the same call on the same kind of device. Without it, PyTorch's generator is used.
        stop_tokens: A row ends with the first of these, and the call ends when all rows have.
        min_new_tokens: No stop token is drawn before so many others.
        banned_tokens: Are never drawn.
        on_tokens: Hears each step's tokens, with None for a row that has ended. A GPU is a few steps ahead of it.
    """
    request = Request(
        [_tokens(f"prompt {i}", prompt) for i, prompt in enumerate(prompts)],
        max_new_tokens,
        Sampling(temperature=0) if sampling is None else sampling,
        seed,
        _tokens("stop_tokens", stop_tokens),
        min_new_tokens,
        _tokens("banned_tokens", banned_tokens),
        on_tokens,
    )
    is_hooked = any(torch_private.may_have_hooks(module) for module in model.modules())
    return Generated(*run(model, decoder, request, captures=not (is_hooked or is_watched())))
