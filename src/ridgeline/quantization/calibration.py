"""Run batches through a module, to show each of its layers the inputs that it gets.

Only a few layers' statistics exist at a time. If the module is a chain of blocks, each pass runs two of them: the one
that was just quantised, and the next. The blocks before those are skipped, and return what the last of them gave in the
pass before. Whether that reproduces the module is tested on the first batch. If not, each pass runs all of it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ridgeline.quantization import streaming

_WINDOW_VALUES = 2**29  # of the statistics that a pass over the whole module collects
_SAME_WITHIN = 0.02  # as a pass need not be deterministic


class Observer(Protocol):
    def add(self, mask: Tensor | None, *args: Any, **keywords: Any) -> None:
        """Take the arguments of a layer's call. `mask` is true at the batch's real tokens."""


class _Stop(Exception):
    """Ends a pass that has reached the last block of interest."""


def _mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _mapped(change, item) for key, item in value.items()}
    return type(value)(_mapped(change, item) for item in value) if type(value) in (tuple, list) else value


def _agree(found: Any, expected: Any) -> bool:
    sides: tuple[list[Tensor], list[Tensor]] = [], []
    for side, value in zip(sides, (found, expected), strict=True):
        _mapped(side.append, value)
    if not sides[0] or [each.shape for each in sides[0]] != [each.shape for each in sides[1]]:
        return False
    return all((a.float() - b.float()).norm() <= _SAME_WITHIN * b.float().norm() for a, b in zip(*sides, strict=True))


@contextmanager
def _returning(block: nn.Module, result: Any) -> Iterator[None]:
    own = vars(block).get("forward")
    vars(block)["forward"] = lambda *_, **__: result
    try:
        yield
    finally:
        del vars(block)["forward"]
        if own is not None:
            vars(block)["forward"] = own


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            yield model.eval()  # type: ignore[misc]
    finally:
        for module, mode in modes.items():
            module.training = mode


def as_batches(calibration: Iterable[Any]) -> list[Any]:
    if isinstance(calibration, (Tensor, str, Mapping)):
        raise TypeError(
            f"calibration must be an iterable of batches, got one {type(calibration).__name__}; wrap it in a list"
        )
    if not (batches := list(calibration)):
        raise ValueError("calibration has no batches")
    for i, batch in enumerate(batches):
        if not isinstance(batch, (Tensor, Mapping, tuple, list)):
            raise TypeError(
                f"calibration's batch {i} is a {type(batch).__name__}, expected the module's arguments: "
                "a tensor, a tuple or a mapping"
            )
    return batches


class Calibration:
    """With a `device`, the module stays where it lies, and only the blocks that run are brought there."""

    def __init__(self, model: nn.Module, batches: list[Any], device: torch.device | str | None) -> None:
        self._model, self._batches = model, batches
        self._device = None if device is None else torch.device(device)
        self._mask: Tensor | None = None
        # A cache of keys and values would be filled by the blocks that run, and read by none.
        self._keywords = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}

    def _call(self, batch: Any) -> None:
        device = self._device or next((each.device for each in self._model.parameters() if not each.is_meta), None)
        batch = _mapped(lambda tensor: tensor.to(device, copy=True), batch)
        args, keywords = (
            ((), batch) if isinstance(batch, Mapping) else ((batch,) if isinstance(batch, Tensor) else batch, {})
        )
        self._mask = mask != 0 if isinstance(mask := keywords.get("attention_mask"), Tensor) else None
        with suppress(_Stop):
            self._model(*args, **{**self._keywords, **keywords})

    def _streamed(self) -> Any:
        return nullcontext() if self._device is None else streaming.streamed(self._model, self._device)

    def _resident(self, blocks: Sequence[nn.Module]) -> Any:
        return nullcontext() if self._device is None else streaming.resident(self._model, blocks, self._device)

    def _replay(self, chain: list[nn.Module], first: int, last: int, batch: Any, entering: Any) -> Any:
        """Run the blocks from `first` to `last`, and return what `first` gave."""
        results = []

        def stop(*_: Any) -> None:
            raise _Stop

        with ExitStack() as stack:
            for skipped in (chain[: max(first - 1, 0)], chain[max(first - 1, 0) : first]):
                result = _mapped(torch.clone, entering)  # the module may change it in place
                for block in skipped:
                    stack.enter_context(_returning(block, result))
            stack.enter_context(
                chain[first].register_forward_hook(lambda *call: results.append(_mapped(torch.clone, call[2])))
            )
            stack.enter_context(chain[last].register_forward_hook(stop))
            self._call(batch)
        return results[0]

    def _chain(self) -> list[nn.Module]:
        """Return the blocks in the order of their calls, or none if skipping them would change the results."""
        chain, results = [], {}

        def record(block: nn.Module, _: Any, result: Any) -> None:
            chain.append(block)
            results["last"] = _mapped(torch.clone, result)

        with ExitStack() as stack, self._streamed():
            for block in streaming.blocks(self._model):
                stack.enter_context(block.register_forward_hook(record))
            self._call(self._batches[0])
        if len(set(chain)) < len(chain):
            return []
        result = None
        for i, block in enumerate(chain):
            with self._resident([block]):
                try:
                    result = self._replay(chain, i, i, self._batches[0], result)
                except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
                    return []  # a block was handed something other than what it expects
        return chain if chain and _agree(result, results["last"]) else []

    @contextmanager
    def _observed(self, observers: Mapping[nn.Module, Observer]) -> Iterator[None]:
        def show(observer: Observer, _: nn.Module, args: Any, keywords: Any) -> None:
            with torch.autocast(next(iter((*args, *keywords.values()))).device.type, enabled=False):
                observer.add(self._mask, *args, **keywords)

        with ExitStack() as stack:
            for layer, observer in observers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(show, observer), with_kwargs=True))
            yield

    def windows(
        self, sizes: Mapping[nn.Module, int], observe: Callable[[nn.Module], Any]
    ) -> Iterator[dict[nn.Module, Any]]:
        """Yield some layers at a time, each with what `observe` made for it, which has seen all batches.

        The caller quantises them before it asks for the next, whose inputs then bear their errors.

        Args:
            sizes: The layers, each with the number of values that its observer holds.
        """
        with _evaluating(self._model):
            chain, waiting = self._chain(), dict(sizes)
        entering: list[Any] = [None] * len(self._batches)
        for last, block in enumerate(chain):
            observers = {layer: observe(layer) for layer in block.modules() if waiting.pop(layer, None) is not None}
            first = max(last - 1, 0)
            with _evaluating(self._model), self._resident(chain[first : last + 1]), self._observed(observers):
                for i, batch in enumerate(self._batches):
                    entering[i] = self._replay(chain, first, last, batch, entering[i])
            yield observers
        del entering
        while waiting:
            observers, room = {}, _WINDOW_VALUES
            while waiting and (not observers or next(iter(waiting.values())) <= room):
                room -= waiting.pop(layer := next(iter(waiting)))
                observers[layer] = observe(layer)
            with _evaluating(self._model), self._streamed(), self._observed(observers):
                for batch in self._batches:
                    self._call(batch)
            yield observers
