"""The backward pass, on any device. Each large tensor is freed as soon as it has been used, which sets the peak."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.mlp import calls, chunks, library_gemm, steps
from ridgeline.ops.mlp.calls import GateUpBackwardCall, MLPCall
from ridgeline.runtime import device as devices
from ridgeline.runtime.dispatch import unchecked
from ridgeline.runtime.layouts import as_rows, flat_rows, working_dtype

# Few chunks are added in 16 bits if fp32 sums would be large. That raises the RMS error by up to a seventh.
_FEW_CHUNKS, _LARGE_WEIGHT = 4, 2**22
_HAS_OUT_DTYPE = hasattr(torch.ops.aten.addmm, "dtype_out")  # from PyTorch 2.8 on
_OLDEST_FOR_BF16 = 80


def _can_widen(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `torch.addmm` takes `out_dtype` for such operands."""
    if not _HAS_OUT_DTYPE or not devices.is_nvidia(device):
        return False
    return dtype != torch.bfloat16 or devices.gpu(device).architecture >= _OLDEST_FOR_BF16


class _Layer:
    """Those gradients of a layer that are wanted, summed over chunks into `sums`."""

    def __init__(self, name: str, wanted: Collection[str], sums: dict[str, Tensor], count: int) -> None:
        self._weight, self._bias = f"w_{name}", f"b_{name}"
        self._wanted, self._sums, self._count = wanted, sums, count

    def add(self, dy: Tensor, x: Any) -> None:
        sums, wide = self._sums, working_dtype(dy)
        if self._bias in self._wanted:
            own = dy.sum(0, dtype=wide)
            sums[self._bias] = own + sums[self._bias] if self._bias in sums else own
        if self._weight not in self._wanted:
            return
        adds = self._weight in sums
        if not adds:
            shape = (dy.shape[1], x.shape[1])
            is_narrow = self._count <= (_FEW_CHUNKS if shape[0] * shape[1] >= _LARGE_WEIGHT else 1)
            sums[self._weight] = dy.new_empty(shape) if is_narrow else dy.new_zeros(shape, dtype=wide)
        total = sums[self._weight]
        if total.dtype == dy.dtype:
            total.addmm_(dy.T, x, beta=adds)
        elif _can_widen(dy.dtype, dy.device):
            torch.addmm(total, dy.T, x, out_dtype=wide, out=total)
        else:
            total += dy.T @ x


def gradients(call: MLPCall, wanted: list[int], given: Any) -> list[Tensor]:
    """`given` is a list of the output's gradient and the saved gate and up values, which this empties."""
    names = [call._fields[i] for i in wanted]
    x, dy = flat_rows(call.x), flat_rows(given[0])
    parts = chunks.halves(*x.shape) if call.saved_parts else calls.parts_of(call, alone=False)
    if call.saved_parts == 1 and len(parts) > 1:
        given[1:] = [whole[part] for part in parts for whole in given[1:]]
    sums: dict[str, Tensor] = {}
    gate, up, down = (_Layer(name, names, sums, len(parts)) for name in ("gate", "up", "down"))

    for part in parts:
        own_x, own_dy = x[part], dy[part].contiguous()
        if call.saved_parts:
            saved = [given.pop(1), given.pop(1)]
        else:
            intermediate, *saved = steps.GATE_UP(calls.gate_up_call(call, own_x, True), unchecked)
            down.add(own_dy, intermediate)
            del intermediate
        want_intermediate = call.saved_parts > 0 and "w_down" in names
        step = GateUpBackwardCall(
            own_dy, call.activation, *calls.down_of(call), saved.pop(0), saved.pop(), want_intermediate
        )
        found = steps.BACKWARD(step, unchecked)
        del step
        if call.saved_parts:
            down.add(own_dy, found.pop() if want_intermediate else None)
        if "x" in names:
            if "x" not in sums:
                sums["x"] = x.new_empty(call.x.shape)
            dx = library_gemm.pull_back(found[0], calls.gate_of(call), as_rows(sums["x"])[part])
            library_gemm.pull_back(found[1], calls.up_of(call), dx, add=True)
        gate.add(found.pop(0), own_x)
        up.add(found.pop(), own_x)
    return [sums.pop(name).to(getattr(call, name).dtype) for name in names]
