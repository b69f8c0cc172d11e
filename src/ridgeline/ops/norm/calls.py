"""The operations' arguments, and the layouts of their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class NormCall(NamedTuple):
    x: Tensor
    weight: Tensor | None
    residual: Tensor | None
    eps: float
    eps_outside: bool

    def for_backward(self, results: Sequence[Tensor]) -> NormCall:
        """The sum stands for both of its terms, and the next layer holds it anyway."""
        return self if self.residual is None else NormCall(results[1], self.weight, None, self.eps, self.eps_outside)


class NormBackwardCall(NamedTuple):
    h: Tensor  # what was normalised
    weight: Tensor | None
    dy: Tensor
    dh: Tensor | None
    eps: float
    eps_outside: bool
    want_dweight: bool


class GatedCall(NamedTuple):
    x: Tensor
    z: Tensor
    weight: Tensor
    eps: float
    groups: int
    norm_before_gate: bool


class GatedBackwardCall(NamedTuple):
    x: Tensor
    z: Tensor
    weight: Tensor
    eps: float
    groups: int
    norm_before_gate: bool
    dy: Tensor
    want_y: bool  # again, for a caller that has not kept it


class ToFP8Call(NamedTuple):
    x: Tensor
    factor: Tensor | None


class FP8Rows(NamedTuple):
    """It stands for `codes * scales`, a tensor of `dtype`."""

    codes: Tensor  # E4M3
    scales: Tensor  # float32 powers of two, `(..., 1)`
    dtype: torch.dtype


def results(call: NormCall) -> dict[str, Tensor]:
    y = call.x.new_empty(call.x.shape)
    return {"y": y} if call.residual is None else {"y": y, "h": call.residual.new_empty(y.shape)}


def fp8_rows(call: NormCall | ToFP8Call) -> dict[str, Tensor]:
    codes = call.x.new_empty(call.x.shape, dtype=torch.float8_e4m3fn)
    return {"y": codes, "scales": call.x.new_empty((*codes.shape[:-1], 1), dtype=torch.float32)}


def fp8_results(call: NormCall) -> dict[str, Tensor]:
    return fp8_rows(call) if call.residual is None else fp8_rows(call) | {"h": call.residual.new_empty(call.x.shape)}


def gradients(call: NormBackwardCall) -> dict[str, Tensor]:
    found = {"dx": call.h.new_empty(call.h.shape)}
    if call.weight is not None and call.want_dweight:
        found["dweight"] = call.weight.new_empty(call.weight.shape)
    return found


def both_gradients(call: NormBackwardCall) -> dict[str, Tensor]:
    """Beside a float32 residual, the input's gradient is the same values in 16 bits."""
    return {"rounded": call.dy.new_empty(call.dy.shape)} | gradients(call)


def gated_results(call: GatedCall) -> dict[str, Tensor]:
    return {"y": call.x.new_empty(call.x.shape)}


def gated_gradients(call: GatedBackwardCall) -> dict[str, Tensor]:
    named = {"dz": call.z, "dx": call.x, "dweight": call.weight} | ({"y": call.x} if call.want_y else {})
    return {name: like.new_empty(like.shape) for name, like in named.items()}
