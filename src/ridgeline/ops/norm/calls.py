"""The arguments of both directions, and the layouts of their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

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


def results(call: NormCall) -> dict[str, Tensor]:
    y = call.x.new_empty(call.x.shape)
    return {"y": y} if call.residual is None else {"y": y, "h": call.residual.new_empty(y.shape)}


def gradients(call: NormBackwardCall) -> dict[str, Tensor]:
    found = {"dx": call.h.new_empty(call.h.shape)}
    if call.weight is not None and call.want_dweight:
        found["dweight"] = call.weight.new_empty(call.weight.shape)
    return found
