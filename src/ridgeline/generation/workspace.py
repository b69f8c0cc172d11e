"""What a model keeps from one generation to the next: its state and its captured step."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ridgeline.generation.fingerprint import fingerprint
from ridgeline.generation.sampling import Recipe, Sampler
from ridgeline.runtime.launch import ceil_div, next_power_of_two

_SMALLEST_GROWTH, _SIZES_AN_OCTAVE, _MOST_WASTE = 256, 8, 4
_capturing = threading.Lock()


class Decoder(NamedTuple):
    """How to run a model token by token. Each function takes the model first, so unbound methods will do.

    Attributes:
        allocate: `(model, rows, capacity)` returns a state for so many rows of up to so many tokens.
        prefill: `(model, state, prompts, sources)` overwrites the state in place, so that row `i` goes on from
            `prompts[sources[i]]`, and returns the logits after each prompt, `(len(prompts), vocabulary)`. The prompts
            are lists of tokens, no two alike.
        step: `(model, state, tokens, positions)` adds one token to each row, in place, and returns the logits,
            `(rows, vocabulary)`. Both tensors are `(rows,)`, and a position is the number of tokens before that one.
            It runs in a CUDA graph, so it may not read values back from the device or depend on Python's variables.
    """

    allocate: Callable[[Any, int, int], Any]
    prefill: Callable[[Any, Any, list[list[int]], list[int]], Tensor]
    step: Callable[[Any, Any, Tensor, Tensor], Tensor]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Garbage may hold an earlier model's graph, and destroying that would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _run_and_capture(step: Callable[[], None], device: torch.device, generator: Any) -> torch.cuda.CUDAGraph:
    """The run compiles the kernels. `torch.cuda.graph` would also collect garbage and empty the allocator's cache."""
    graph, current, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device), _capture_stream(device)
    if generator is not None:
        graph.register_generator_state(generator)
    with _capturing, torch.cuda.stream(side):
        side.wait_stream(current)
        try:
            step()
            with _without_collections():
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(side)
    return graph


class Workspace:
    """It does not refer to its model, so it goes when that does."""

    def __init__(self, key: Any, state: Any, rows: int, capacity: int, device: torch.device) -> None:
        self.key, self.state, self.capacity = key, state, capacity
        self.positions = torch.empty(rows, dtype=torch.int64, device=device)
        self._sampler: Sampler | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def sampler(self, recipe: Recipe, logits: Tensor) -> Sampler:
        if self._sampler is None or self._sampler.recipe != recipe:
            self._graph, self._sampler = None, Sampler(recipe, logits)
        return self._sampler

    def advance(self, model: nn.Module, decoder: Decoder, sampler: Sampler, captures: bool) -> None:
        """Feed the sampler's tokens to the model, and draw the next."""

        def step() -> None:
            sampler(decoder.step(model, self.state, sampler.results[0], self.positions))
            self.positions += 1

        if not captures:
            step()
        elif self._graph is None:
            self._graph = _run_and_capture(step, self.positions.device, sampler.generator)
        else:
            self._graph.replay()


_kept: WeakKeyDictionary[nn.Module, Workspace] = WeakKeyDictionary()


def _capacity(tokens: int) -> int:
    """Round up, so that a conversation which grows seldom captures again."""
    growth = max(next_power_of_two(tokens) // (2 * _SIZES_AN_OCTAVE), _SMALLEST_GROWTH)
    return ceil_div(tokens, growth) * growth


@contextlib.contextmanager
def borrowed(
    model: nn.Module, decoder: Decoder, rows: int, tokens: int, device: torch.device, settings: Any
) -> Iterator[Workspace]:
    """Lend the model's workspace, or a new one. A call that runs meanwhile, or after this one failed, makes its own."""
    key = (decoder.allocate, decoder.step, rows, settings, torch.is_inference_mode_enabled(), fingerprint(model))
    workspace, capacity = _kept.pop(model, None), _capacity(tokens)
    if workspace is None or workspace.key != key or not tokens <= workspace.capacity <= _MOST_WASTE * capacity:
        del workspace  # before the next one is allocated
        workspace = Workspace(key, decoder.allocate(model, rows, capacity), rows, capacity, device)
    yield workspace
    _kept[model] = workspace


def release(model: nn.Module | None = None) -> None:
    """Free the state and the graph that generation keeps for a model and the models within it, or for all models."""
    for each in list(_kept) if model is None else model.modules():
        _kept.pop(each, None)
