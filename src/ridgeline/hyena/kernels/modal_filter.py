"""Launch modal_filter.cu."""

from __future__ import annotations

import struct
from pathlib import Path

import torch
from torch import Tensor

from ridgeline.runtime.launch import Kernel, ceil_div, describe

_THREADS = 128
_PASSES = 64
_BLOCK_STEPS = _PASSES * _THREADS * 4
_pack_sizes = struct.Struct("3q").pack

KERNEL = Kernel(Path(__file__).with_suffix(".cu"), _THREADS, (_PASSES + 1) * 64, THREADS=_THREADS, PASSES=_PASSES)


def modal_filter(residues: Tensor, log_poles: Tensor, times: Tensor | None, length: int) -> list[Tensor]:
    groups, modes = residues.shape
    h = residues.new_empty((groups, length), dtype=torch.float32)
    if groups and length:
        arrays = describe(residues) + describe(log_poles) + describe(times)
        KERNEL.launch(
            h.device, groups * ceil_div(length, _BLOCK_STEPS), arrays + _pack_sizes(h.data_ptr(), modes, length)
        )
    return [h]
