"""Convert block scales to and from the tiled layout that Blackwell's tensor cores read."""

from __future__ import annotations

import torch
from torch import Tensor

from ridgeline.ops.nvfp4.calls import SCALE_DTYPE
from ridgeline.runtime import checks
from ridgeline.runtime.launch import ceil_div

_TILE_ROWS, _TILE_COLUMNS, _BAND_ROWS = 128, 4, 32
_BANDS = _TILE_ROWS // _BAND_ROWS


def _bytes(name: str, scales: Tensor) -> Tensor:
    if checks.require_tensor(name, scales).dtype not in (SCALE_DTYPE, torch.uint8):
        raise TypeError(f"{name} has dtype {scales.dtype}, expected float8_e4m3fn, or its bytes as uint8")
    return scales.view(torch.uint8)


def swizzle_scales(scales: Tensor) -> Tensor:
    """Return row-major scales `(rows, columns)` as a flat tensor of 128 x 4 tiles, padded with zeros.

    With `T = ceil(columns / 4)`, entry `(r, c)` goes to `(r//128*T + c//4)*512 + r%32*16 + r%128//32*4 + c%4`.
    """
    data = _bytes("scales", scales)
    if data.dim() != 2:
        raise ValueError(f"scales has shape {tuple(data.shape)}, expected (rows, columns)")
    rows, columns = data.shape
    down, across = ceil_div(rows, _TILE_ROWS), ceil_div(columns, _TILE_COLUMNS)
    padded = data.new_zeros(down * _TILE_ROWS, across * _TILE_COLUMNS)
    padded[:rows, :columns] = data
    return padded.reshape(down, _BANDS, _BAND_ROWS, across, _TILE_COLUMNS).transpose(1, 3).flatten().view(scales.dtype)


def unswizzle_scales(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    """Undo `swizzle_scales`. `swizzled` may have any shape; `columns` is K / 16."""
    data = _bytes("swizzled", swizzled)
    rows, columns = checks.integer("rows", rows, 0), checks.integer("columns", columns, 0)
    down, across = ceil_div(rows, _TILE_ROWS), ceil_div(columns, _TILE_COLUMNS)
    padded = (down * _TILE_ROWS, across * _TILE_COLUMNS)
    if data.numel() != padded[0] * padded[1]:
        raise ValueError(f"swizzled has {data.numel()} scales, expected {padded[0]} x {padded[1]} with the padding")
    tiles = data.reshape(down, across, _BAND_ROWS, _BANDS, _TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(padded)[:rows, :columns].contiguous().view(swizzled.dtype)
