"""The transform as an operation, which joins its kernels to its PyTorch fallback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ridgeline.ops.hadamard import calls, portable
from ridgeline.ops.hadamard.calls import HadamardCall
from ridgeline.ops.hadamard.kernels import metal, transform
from ridgeline.runtime.dispatch import Operation, as_list, needs_gradients, unchecked
from ridgeline.runtime.torch_private import is_transformed


def _backward(call: HadamardCall, wanted: list[int], gradients: Sequence[Any]) -> list[Any]:
    """The transpose is a differentiable call too, so there are derivatives of every order."""
    dy = gradients[0]
    return [None] if dy is None else HADAMARD(call._replace(x=dy, inverse=not call.inverse), unchecked)


def _without_cuda(call: HadamardCall) -> list[Tensor]:
    can_launch = metal.is_on_apple(call.x) and not (needs_gradients(call) or is_transformed(call))
    return [y] if can_launch and (y := metal.transform(call)) is not None else portable.hadamard(call)


def _why_no_kernel(call: HadamardCall) -> str | None:
    too_many = call.signs is not None and len(call.signs) > transform.LONGEST_ROW
    return f"there are more than {transform.LONGEST_ROW} signs" if too_many else None


HADAMARD = Operation(
    "hadamard",
    HadamardCall,
    plan=lambda call, _: transform.plan(call),
    portable=_without_cuda,
    allocate=as_list(calls.results),
    why_no_kernel=_why_no_kernel,
    gradients=_backward,
    plans_portable=True,
)
