"""Join the kernels to the PyTorch fallback. Many tokens go a chunk at a time, which bounds the workspace."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.mlp.experts import calls, expanded, plans
from ridgeline.ops.mlp.experts.calls import ExpertsCall
from ridgeline.ops.nvfp4 import portable
from ridgeline.ops.nvfp4.operations import DEQUANTIZE
from ridgeline.runtime.dispatch import Operation, as_list, unchecked, without_autocast
from ridgeline.runtime.launch import ceil_div
from ridgeline.runtime.plans import Implementation

_CHUNK_VALUES = 2**28  # of the gathered activations
_OF_TOKENS = ("x", "indices", "weights", "residual")
_expand = partial(DEQUANTIZE, check=unchecked)


def _chunks(call: ExpertsCall) -> list[slice]:
    widest = max(call.x.shape[1], call.up_codes.shape[1], call.down_codes.shape[1])
    tokens, most = len(call.x), max(_CHUNK_VALUES // max(call.indices.shape[1] * widest, 1), 1)
    step = ceil_div(tokens, ceil_div(tokens, most)) if tokens > most else most
    return [slice(first, first + step) for first in range(0, max(tokens, 1), step)]


def _part(call: ExpertsCall, tokens: slice) -> ExpertsCall:
    parts: dict[str, Any] = {name: part[tokens] for name in _OF_TOKENS if (part := getattr(call, name)) is not None}
    return call._replace(**parts)


def _by_chunks(run: Implementation, call: ExpertsCall) -> list[Tensor]:
    found = [run(_part(call, tokens))[0] for tokens in _chunks(call)]
    return found if len(found) == 1 else [torch.cat(found)]


def _plan(call: ExpertsCall, _: tuple[str, ...]) -> Implementation:
    if len(_chunks(call)) > 1:
        return partial(_by_chunks, partial(EXPERTS, check=unchecked))
    return plans.plan(call) or partial(without_autocast, partial(expanded.forward, expand=_expand))


def _backward(call: ExpertsCall, wanted: list[int], gradients: Sequence[Any]) -> list[Tensor]:
    expand = portable.dequantize if call.x.dtype == torch.float64 else _expand
    with torch.autocast(call.x.device.type, enabled=False):
        found = [expanded.backward(_part(call, each), wanted, [gradients[0][each]], expand) for each in _chunks(call)]
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


EXPERTS: Operation = Operation(
    "nvfp4_experts",
    ExpertsCall,
    plan=_plan,
    portable=partial(_by_chunks, partial(expanded.forward, expand=portable.dequantize)),
    allocate=as_list(calls.results),
    backward_pass=_backward,
)
