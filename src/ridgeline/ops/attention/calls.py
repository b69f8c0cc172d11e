"""The arguments of the rotation, and the layout of its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class RotaryCall(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    inverse: bool
    trains_tables: bool  # only their gradients need `x`

    def for_backward(self, _results: Sequence[Tensor]) -> Any:
        return self if self.trains_tables else self._replace(x=None)  # type: ignore[arg-type]


def results(call: RotaryCall) -> dict[str, Tensor]:
    return {"y": call.x.new_empty(call.x.shape)}
