"""The family in vectorised PyTorch, a chunk of rows at a time. Scales are handled as bytes, which every device has."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ridgeline.ops.nvfp4 import calls, expanded
from ridgeline.ops.nvfp4.calls import (
    BLOCK,
    DequantizeCall,
    GemvCall,
    LinearCall,
    QuantizeCall,
    scale_of_rows,
)
from ridgeline.runtime import e4m3
from ridgeline.runtime.layouts import flat_rows

_CHUNK_VALUES = 2**20
_GEMM_CHUNK_VALUES = 2**22
# These mirror quantize.cu.
_LARGEST_VALUE, _LARGEST_SCALE, _LEAST_GLOBAL_SCALE, _SEARCH_RANGE = 6, 448, 2.0**-110, 1536
_LEAST_SCALE_BYTE, _LARGEST_SCALE_BYTE = 1, 0x7E
_SEARCH_OFFSETS = (-2, -1, 1, 2, 3, 4, 5, 6)
_SIGN = 8


class _Tables:
    def __init__(self, device: torch.device) -> None:
        self.magnitudes = torch.tensor(e4m3.float_format(2, 1), dtype=torch.float32, device=device)
        values = torch.cat([self.magnitudes, -self.magnitudes])
        # A byte's two values as one element, since gathering single elements is several times as fast as rows.
        self.pairs = torch.cartesian_prod(values, values).flip(1).view(torch.int64).flatten()
        self.scales = e4m3.values_of_bytes(device)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten().int()).view(indices.shape)


def _row_chunks(rows: int, width: int, chunk_values: int = 0) -> Iterator[slice]:
    step = max((chunk_values or _CHUNK_VALUES) // max(width, 1), 1)
    return (slice(first, first + step) for first in range(0, rows if width else 0, step))


def dequantize(call: DequantizeCall) -> list[Tensor]:
    codes, scales = flat_rows(call.codes), flat_rows(call.scales.view(torch.uint8))
    tables, wide = _Tables(codes.device), torch.promote_types(call.dtype, torch.float32)
    global_scale, w = scale_of_rows(call.global_scale, len(codes)), calls.dequantize_results(call)["w"]
    for rows in _row_chunks(len(codes), w.shape[-1]):
        units = _look_up(tables.scales, scales[rows]).to(wide) * global_scale[rows, None]
        values = _look_up(tables.pairs, codes[rows]).view(torch.float32).unflatten(1, (-1, BLOCK))
        torch.mul(values, units[..., None], out=flat_rows(w)[rows].unflatten(1, (-1, BLOCK)))
    return [w]


def _nearest_scale_bytes(scales: Tensor) -> Tensor:
    return e4m3.nearest_bytes(scales.nan_to_num(1).clamp(e4m3.float_format(4, 3)[_LEAST_SCALE_BYTE], _LARGEST_SCALE))


def _nearest_codes(sizes: Tensor) -> Tensor:
    """A code is linear in the magnitude on [0, 2], [2, 4] and [4, 6]."""
    return (2 * sizes).round_().minimum(sizes.round().add_(2)).minimum((sizes / 2).round_().add_(4)).clamp_(max=7)


def _search(sizes: Tensor, nearest: Tensor, global_scale: Tensor, tables: _Tables, importance: Tensor | None) -> Tensor:
    def error(scale_bytes: Tensor) -> Tensor:
        scales = _look_up(tables.scales, scale_bytes)
        scaled = (sizes / (scales * global_scale)[..., None]).nan_to_num_()
        squares = (scaled - _look_up(tables.magnitudes, _nearest_codes(scaled))).square_()
        return (squares if importance is None else squares.mul_(importance)).sum(-1) * scales.square()

    best, least = nearest, error(nearest)
    for offset in _SEARCH_OFFSETS:
        candidate = (nearest + offset).clamp(_LEAST_SCALE_BYTE, _LARGEST_SCALE_BYTE)
        found = error(candidate)
        best, least = torch.where(found < least, candidate, best), torch.minimum(found, least)
    return best


def peak_of(w: Tensor) -> Tensor:
    """Return the largest magnitude, in float32."""
    return torch.stack(w.aminmax()).abs().max().float() if w.numel() else w.new_zeros((), dtype=torch.float32)


def global_scale_for(peak: Tensor, search: bool) -> Tensor:
    # Tensors on both sides, or PyTorch may multiply by a reciprocal.
    limit = torch.full_like(peak, _SEARCH_RANGE if search else _LARGEST_VALUE * _LARGEST_SCALE)
    scale = (limit / peak).reciprocal() if search else peak / limit
    return torch.where(peak.isfinite(), scale.clamp(min=_LEAST_GLOBAL_SCALE), math.nan)


def quantize(call: QuantizeCall, importance: Tensor | None = None, chunk_values: int = 0) -> list[Tensor]:
    """`importance` weighs the search's squared errors. It is `(matrices, K)`, for `w` of `(matrices, N, K)`."""
    w, tables, results = flat_rows(call.w), _Tables(call.w.device), calls.quantize_results(call)
    chosen = call.global_scale
    if chosen is None:
        chosen = results["found_scale"] = global_scale_for(peak_of(w), call.search)
    for rows in _row_chunks(len(w), w.shape[1], chunk_values):
        values, global_scale = w[rows].float().unflatten(1, (-1, BLOCK)), scale_of_rows(chosen, len(w))[rows, None]
        sizes = values.abs()
        peaks = sizes.amax(-1)
        scale_bytes = _nearest_scale_bytes(peaks / (_LARGEST_VALUE * global_scale))
        if call.search:
            own = None
            if importance is not None:
                matrices = torch.arange(rows.start, rows.start + len(sizes), device=w.device) // call.w.shape[1]
                own = importance[matrices].view_as(sizes)
            scale_bytes = _search(sizes, scale_bytes, global_scale, tables, own)
        units = _look_up(tables.scales, scale_bytes) * global_scale
        codes = _nearest_codes(sizes / units[..., None]).nan_to_num_().to(torch.uint8)
        codes = codes.add_(values.signbit(), alpha=_SIGN).flatten(1)
        flat_rows(results["codes"])[rows] = codes[:, 0::2] | codes[:, 1::2] << 4
        flat_rows(results["scales"])[rows] = torch.where(peaks.isfinite(), scale_bytes, e4m3.NAN_BYTE)
    return list(results.values())


def linear(call: LinearCall) -> list[Tensor]:
    return expanded.linear(call._replace(scales=call.scales.view(torch.uint8)), dequantize, _GEMM_CHUNK_VALUES)


def gemv(call: GemvCall) -> list[Tensor]:
    y, one = calls.gemv_results(call)["y"], call.a.new_ones((), dtype=torch.float32)
    vectors = dequantize(DequantizeCall(call.b[0].T, call.sfb[0].T, one, torch.float32))[0]
    for matrix, vector in enumerate(vectors):
        y[:, 0, matrix] = linear(LinearCall(vector, call.a[..., matrix], call.sfa[..., matrix], one))[0]
    return [y]
