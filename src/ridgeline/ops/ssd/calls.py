"""The arguments of the family's operations, and the layouts of their results."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ridgeline.runtime import autograd
from ridgeline.runtime.layouts import count_sequences, working_dtype


class SsdCall(NamedTuple):
    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    dt_bias: Tensor | None
    softplus: bool
    dt_min: float
    dt_max: float
    state: Tensor | None
    want_state: bool
    cu_seqlens: Tensor | None


class StepCall(NamedTuple):
    """It has no axis of time."""

    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    dt_bias: Tensor | None
    softplus: bool
    dt_min: float
    dt_max: float
    state: Tensor
    z: Tensor | None


BackwardCall = autograd.backward_call(SsdCall, "dy", "dfinal")


def state_shape(call: Any) -> tuple[int, ...]:
    return count_sequences(call.x, getattr(call, "cu_seqlens", None)), *call.x.shape[-2:], call.B.shape[-1]


def results(call: SsdCall) -> dict[str, Tensor]:
    found = {"y": call.x.new_empty(call.x.shape)}
    if call.want_state:
        found["final"] = call.x.new_empty(state_shape(call), dtype=working_dtype(call.x))
    return found


def aggregate(call: Any) -> dict[str, Tensor]:
    """The state that the steps alone leave, or with `dy` what they alone give to the initial state's gradient."""
    return {"final": call.x.new_empty(state_shape(call), dtype=working_dtype(call.x))}


def step_results(call: StepCall) -> dict[str, Tensor]:
    return {"y": call.x.new_empty(call.x.shape), "final": call.state.new_empty(call.state.shape)}


def gradients(call: Any) -> dict[str, Tensor]:
    return {call._fields[i]: call[i].new_empty(call[i].shape) for i in autograd.inputs(call)}


def as_sequence(call: StepCall, state: Tensor) -> SsdCall:
    x, dt, B, C = (each[:, None] for each in (call.x, call.dt, call.B, call.C))
    return SsdCall(
        x, dt, call.A, B, C, call.D, call.dt_bias, call.softplus, call.dt_min, call.dt_max, state, True, None
    )
