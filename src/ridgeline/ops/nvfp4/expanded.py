"""GEMMs with many rows: expand a chunk of the weights at a time, and let PyTorch multiply."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES, DequantizeCall, LinearCall, scale_of_rows
from ridgeline.runtime.layouts import flat_rows, with_leading_axes

_OUTPUT_MULTIPLE = 256  # keeps chunks aligned for tensor cores


def linear(call: LinearCall, expand: Callable[[DequantizeCall], list[Tensor]], chunk_values: int) -> list[Tensor]:
    x, codes, scales, global_scale, bias, transposed = call
    outputs = 2 * codes.shape[1] if transposed else codes.shape[0]
    step = max(chunk_values // max(x.shape[-1], 1) // _OUTPUT_MULTIPLE, 1) * _OUTPUT_MULTIPLE
    bias = None if bias is None else bias.to(x.dtype)

    def product(part: DequantizeCall, part_bias: Tensor | None) -> Tensor:
        w = expand(part)[0]
        return with_leading_axes(torch.nn.functional.linear(flat_rows(x), w.T if transposed else w, part_bias), x)

    def chunk(first: int) -> Tensor:
        if transposed:
            blocks = slice(first // BLOCK, (first + step) // BLOCK)
            columns = slice(blocks.start * BLOCK_BYTES, blocks.stop * BLOCK_BYTES)
            return product(DequantizeCall(codes[:, columns], scales[:, blocks], global_scale, x.dtype), None)
        rows = slice(first, first + step)
        part = DequantizeCall(codes[rows], scales[rows], scale_of_rows(global_scale, outputs)[rows], x.dtype)
        return product(part, None if bias is None else bias[rows])

    if outputs <= step:
        return [product(DequantizeCall(codes, scales, global_scale, x.dtype), bias)]
    y = x.new_empty((*x.shape[:-1], outputs))
    for first in range(0, outputs, step):
        y[..., first : first + step] = chunk(first)
    return [y]
