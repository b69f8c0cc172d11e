"""The backward pass, on any device. Each large tensor is freed as soon as it has been used, which sets the peak."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ridgeline.mlp import calls, chunks, products, steps
from ridgeline.mlp.calls import GradientCall, MLPCall
from ridgeline.runtime.dispatch import unchecked
from ridgeline.runtime.layouts import as_rows, flat_rows, working_dtype

_RUN = 8  # chunks whose products are added in 16 bits. Longer runs would round too often


class _Layer:
    """Those gradients of a layer that are wanted, summed over chunks."""

    def __init__(self, name: str, wanted: Collection[str]) -> None:
        self._weight, self._bias, self._wanted = f"w_{name}", f"b_{name}", wanted
        self._chunks = 0
        self._run: Any = None
        self._totals: dict[str, Tensor] = {}

    def _gather(self, name: str, part: Tensor) -> None:
        if name in self._totals:
            self._totals[name] += part
        else:
            self._totals[name] = part.to(working_dtype(part))

    def add(self, dy: Tensor, x: Any) -> None:
        if self._bias in self._wanted:
            self._gather(self._bias, dy.sum(0, dtype=working_dtype(dy)))
        if self._weight not in self._wanted:
            return
        if self._chunks == _RUN and dy.dtype != working_dtype(dy):
            self._gather(self._weight, self._run)
            self._chunks = 0
        if self._run is None:
            self._run = dy.new_empty((dy.shape[1], x.shape[1]))
        self._run.addmm_(dy.T, x, beta=self._chunks > 0)
        self._chunks += 1

    def gradients(self) -> dict[str, Tensor]:
        if self._weight in self._totals:
            self._run += self._totals.pop(self._weight)
        return self._totals | {self._weight: self._run}


def gradients(call: MLPCall, wanted: list[int], given: Any) -> list[Tensor]:
    """`given` is a list of the output's gradient and the kept gate and up values, which this empties."""
    names = [call._fields[i] for i in wanted]
    x, dy, dx = flat_rows(call.x), flat_rows(given[0]), None
    gate, up, down = (_Layer(name, names) for name in ("gate", "up", "down"))
    if call.kept_parts:
        parts = chunks.halves(*x.shape)
        if len(given) < 1 + 2 * len(parts):
            given[1:] = [whole[part] for part in parts for whole in given[1:]]
    else:
        parts = chunks.split(len(x), call.chunk_rows or chunks.default_rows(len(x), len(call.w_gate), alone=False))

    for part in parts:
        own_x, own_dy, hidden = x[part], dy[part].contiguous(), None
        if call.kept_parts:
            kept = [given.pop(1), given.pop(1)]
        else:
            hidden, *kept = steps.HIDDEN(calls.hidden_call(call, own_x, True), unchecked)
            down.add(own_dy, hidden)
            del hidden
        want_hidden = call.kept_parts > 0 and "w_down" in names
        step = GradientCall(own_dy, call.activation, *calls.down_of(call), kept.pop(0), kept.pop(), want_hidden)
        found = steps.GRADIENT(step, unchecked)
        del step
        if call.kept_parts:
            down.add(own_dy, found.pop() if want_hidden else None)
        if "x" in names:
            dx = torch.empty_like(call.x, memory_format=torch.contiguous_format) if dx is None else dx
            products.pull_back(found[0], calls.gate_of(call), as_rows(dx)[part])
            products.pull_back(found[1], calls.up_of(call), as_rows(dx)[part], add=True)
        gate.add(found.pop(0), own_x)
        up.add(found.pop(), own_x)

    results: dict[str, Any] = {"x": dx} | gate.gradients() | up.gradients() | down.gradients()
    return [results[name].to(getattr(call, name).dtype) for name in names]
