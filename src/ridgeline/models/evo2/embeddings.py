"""The outputs of modules, by name, pooled as they pass."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.models.evo2 import passes
from ridgeline.models.evo2.attention import Rotary
from ridgeline.models.evo2.model import Network

_POOLS = ("mean", "last", None)
_SUM_ROWS = 2**14  # a sum in float32 may copy what it adds


class _Collector:
    """A forward hook. The bases of all sequences pass it in order, in calls of any size."""

    def __init__(self, lengths: Sequence[int], pool: str | None) -> None:
        self._lengths, self._pool = lengths, pool
        self._parts: list[Tensor] = []
        self._seen = 0  # of the sequence that is passing
        self.found: list[Tensor] = []

    def __call__(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        rows = (output[0] if isinstance(output, tuple) else output).flatten(0, 1)
        while len(rows):
            length = self._lengths[len(self.found)]
            count = min(length - self._seen, len(rows), _SUM_ROWS)
            own, rows, self._seen = rows[:count], rows[count:], self._seen + count
            if self._pool == "mean":
                self._parts.append(own.sum(0, keepdim=True, dtype=torch.float32) / length)
            elif self._pool is None:
                self._parts.append(own.to("cpu", copy=True))
            else:
                self._parts = [own[-1:].to(torch.float32, copy=True)]
            if self._seen == length:
                whole, self._parts, self._seen = torch.cat(self._parts), [], 0
                self.found.append(whole if self._pool is None else whole.sum(0))


def named_modules(model: Network, layers: Sequence[str]) -> dict[str, nn.Module]:
    known = {
        name: each for name, each in model.named_modules() if name and not isinstance(each, (nn.ModuleList, Rotary))
    }
    for name in layers:
        if name not in known:
            last = len(model.blocks) - 1
            raise ValueError(f"there is no layer {name!r}; names are like 'blocks.{last}' or 'blocks.{last}.mlp.l3'")
    if not layers:
        raise ValueError("layers is empty, expected one name or more")
    return {name: known[name] for name in layers}


def _depth(layers: Sequence[str]) -> int | None:
    """Return how many blocks have to run, or None for all of them and the final norm."""
    blocks = [re.match(r"blocks\.(\d+)", name) for name in layers]
    return None if "norm" in layers else max((int(block[1]) + 1 for block in blocks if block), default=0)


def embed(
    model: Network,
    sequences: Sequence[bytes],
    layers: Sequence[str],
    pool: str | None,
    size: int,
    progress: passes.Progress = passes.unheard,
) -> dict[str, Any]:
    if pool not in _POOLS:
        raise ValueError(f"pool is {pool!r}, expected 'mean', 'last' or None")
    if not sequences:
        raise ValueError("sequences is empty, expected one or more")
    modules, lengths = named_modules(model, layers), [len(sequence) for sequence in sequences]
    collectors = {name: _Collector(lengths, pool) for name in modules}
    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(collectors[name]))
        for *_, stream in passes.run(model, sequences, size, _depth(layers), progress):
            for part in passes.chunks(stream.shape[1], size) if "norm" in layers else ():
                model.norm(stream[:, part].to(model.device))
            del stream
    return {name: each.found if pool is None else torch.stack(each.found) for name, each in collectors.items()}
