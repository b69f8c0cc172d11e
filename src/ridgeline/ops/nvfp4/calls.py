"""The arguments of the family's operations, and the layouts of their results."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 16  # values that share a scale
BLOCK_BYTES = BLOCK // 2
SCALE_DTYPE = torch.float8_e4m3fn


class LinearCall(NamedTuple):
    x: Tensor
    codes: Tensor
    scales: Tensor  # E4M3, or its bytes
    global_scale: Tensor
    bias: Tensor | None = None
    transposed: bool = False  # x @ W, which is the gradient of x @ W.T, and the reverse

    def for_backward(self, _results: Any) -> Any:
        return self._replace(x=None)  # type: ignore[arg-type]


class GatedCall(NamedTuple):
    """The first half of a gated MLP: act(gate) * up."""

    x: Tensor
    activation: int
    codes: Tensor
    scales: Tensor
    global_scale: Tensor
    bias: Tensor | None
    up_codes: Tensor
    up_scales: Tensor
    up_global_scale: Tensor
    up_bias: Tensor | None

    @property
    def transposed(self) -> bool:
        return False


class GemvCall(NamedTuple):
    a: Tensor
    b: Tensor
    sfa: Tensor
    sfb: Tensor
    out: Tensor | None = None


class QuantizeCall(NamedTuple):
    w: Tensor
    global_scale: Tensor | None
    search: bool


class RotateCall(NamedTuple):
    """Quantise the Hadamard transform of `w`. More fields on `QuantizeCall` would break exported programs."""

    w: Tensor
    global_scale: Tensor | None
    search: bool
    rotation: int
    signs: Tensor | None


class DequantizeCall(NamedTuple):
    codes: Tensor
    scales: Tensor
    global_scale: Tensor
    dtype: torch.dtype


def linear_results(call: LinearCall | GatedCall) -> dict[str, Tensor]:
    width = 2 * call.codes.shape[1] if call.transposed else call.codes.shape[0]
    return {"y": call.x.new_empty((*call.x.shape[:-1], width))}


def gemv_results(call: GemvCall) -> dict[str, Tensor]:
    outputs, _, matrices = call.a.shape
    return {"y": call.a.new_empty((matrices, outputs, 1), dtype=torch.float16).permute(1, 2, 0)}


def quantize_results(call: QuantizeCall | RotateCall) -> dict[str, Tensor]:
    """The scales are bytes, and there is a global scale only if none was given."""
    w, (*leading, width) = call.w, call.w.shape
    results = {
        "codes": w.new_empty((*leading, width // 2), dtype=torch.uint8),
        "scales": w.new_empty((*leading, width // BLOCK), dtype=torch.uint8),
    }
    return results | ({"found_scale": w.new_empty((), dtype=torch.float32)} if call.global_scale is None else {})


def dequantize_results(call: DequantizeCall) -> dict[str, Tensor]:
    return {"w": call.codes.new_empty((*call.codes.shape[:-1], 2 * call.codes.shape[-1]), dtype=call.dtype)}


def scale_of_rows(global_scale: Tensor, rows: int) -> Tensor:
    """Return a global scale as `(rows,)`. It is a view if the scale is one value, a vector or dense."""
    return global_scale.reshape(-1).expand(rows)
