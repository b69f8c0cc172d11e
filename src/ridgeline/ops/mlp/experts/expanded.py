"""Both passes by PyTorch's batched GEMM, on weights that are expanded a few experts at a time.

Each expert's pairs of a token and a slot are padded to whole tiles. The most tiles that any routing can need is known
from the shapes, so nothing has to be read on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.ops.mlp.calls import ACTIVATIONS
from ridgeline.ops.mlp.experts import calls
from ridgeline.ops.mlp.experts.calls import ExpertsCall
from ridgeline.ops.mlp.portable import FUNCTIONS
from ridgeline.ops.nvfp4.calls import DequantizeCall
from ridgeline.runtime import autograd
from ridgeline.runtime.launch import ceil_div, next_power_of_two
from ridgeline.runtime.layouts import working_dtype

Expand = Callable[[DequantizeCall], list[Tensor]]
_MOST_TILE_ROWS = 1024
_GPU_CHUNK_VALUES, _CPU_CHUNK_VALUES = 2**27, 2**22


class _Tiles(NamedTuple):
    experts: Tensor  # (tiles,)
    pairs: Tensor  # (tiles, rows). Padding names the pair after the last.


def _tiles(call: ExpertsCall) -> Iterator[_Tiles]:
    """Yield as many at a time as fit the budget of memory."""
    count, pairs, device = len(call.up_codes), call.indices.numel(), call.x.device
    height = min(next_power_of_two(ceil_div(pairs, count)), _MOST_TILE_ROWS)
    chosen, order = call.indices.flatten().long().sort(stable=True)
    bounds = torch.searchsorted(chosen, torch.arange(count + 1, device=device))
    tile_counts = (bounds.diff() + height - 1) // height
    tile_ends = tile_counts.cumsum(0)
    tiles = torch.arange((pairs + min(count, pairs) * (height - 1)) // height, device=device)
    experts = torch.searchsorted(tile_ends, tiles, right=True).clamp(max=count - 1)
    first_rows = bounds[experts] + (tiles - (tile_ends - tile_counts)[experts]) * height
    rows = first_rows[:, None] + torch.arange(height, device=device)
    members = torch.where(rows < bounds[experts + 1, None], order[rows.clamp(max=pairs - 1)], pairs)

    width, outer = call.up_codes.shape[1], max(call.x.shape[1], call.down_codes.shape[1])
    values = max(width * outer, height * outer, height * width)  # of a tile's largest operand
    step = max((_GPU_CHUNK_VALUES if call.x.is_cuda else _CPU_CHUNK_VALUES) // max(values, 1), 1)
    return map(_Tiles, experts.split(step), members.split(step))


def _apply(call: ExpertsCall, expand: Expand, experts: Tensor, x: Tensor, weights: Tensor) -> list[Tensor]:
    def times(layer: str, rows: Tensor) -> Tensor:
        codes, scales, global_scale, _ = calls.matrix(call, layer)
        parts = codes, scales.view(torch.uint8), calls.scale_of_rows(global_scale, codes)
        codes, scales, global_scale = (part.index_select(0, experts) for part in parts)
        return rows @ expand(DequantizeCall(codes, scales, global_scale, rows.dtype))[0].mT

    activate, up = FUNCTIONS[ACTIVATIONS[call.activation]], times("up", x)
    return [times("down", activate(up) if call.gate_codes is None else activate(times("gate", x)) * up) * weights]


def _padded(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])


def _of_tokens(of_pairs: Tensor, call: ExpertsCall) -> Tensor:
    """Each pair has a row of its own until here, since adding them with atomics would not be deterministic."""
    return of_pairs[:-1].unflatten(0, call.indices.shape).sum(1, dtype=working_dtype(call.x))


def forward(call: ExpertsCall, expand: Expand) -> list[Tensor]:
    x, weights, top_k = _padded(call.x), _padded(call.weights.reshape(-1, 1)), call.indices.shape[1]
    found = x.new_zeros((len(weights), call.down_codes.shape[1]))
    for experts, pairs in _tiles(call) if call.indices.numel() else ():
        found[pairs] = _apply(call, expand, experts, x[pairs // top_k], weights[pairs])[0].to(x.dtype)
    y = _of_tokens(found, call)
    return [(y if call.residual is None else y + call.residual).to(x.dtype)]


def backward(call: ExpertsCall, wanted: list[int], gradients: Sequence[Any], expand: Expand) -> list[Tensor]:
    """Each chunk is computed again, so no expanded weights are kept between the passes."""
    x, weights, top_k = _padded(call.x.detach()), _padded(call.weights.detach().reshape(-1, 1)), call.indices.shape[1]
    dy, dx, dweights = _padded(gradients[0]), x.new_zeros((len(weights), x.shape[1])), torch.zeros_like(weights)
    for experts, pairs in _tiles(call) if call.indices.numel() else ():
        tokens, run = pairs // top_k, partial(_apply, call, expand, experts)
        dx[pairs], dweights[pairs] = autograd.pull_back(run, [x[tokens], weights[pairs]], [dy[tokens]])
    found = {"x": _of_tokens(dx, call), "weights": dweights[:-1].view(call.weights.shape), "residual": dy[:-1]}
    return [found[name].to(getattr(call, name).dtype) for name in (call._fields[i] for i in wanted)]
