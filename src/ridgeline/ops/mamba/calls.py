"""The arguments of each internal operation, and the shapes, dtypes and layouts of its results."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.runtime import autograd
from ridgeline.runtime.layouts import count_sequences, empty_sequence, working_dtype

INTERVAL_BYTES = 256  # of one channel's input between two checkpoints
_AGGREGATE_ROWS = 2**16
_LEAST_AGGREGATE_STEPS = 1024


class ScanCall(NamedTuple):
    """A step has no time axis: its B and C are (batch, N) or (batch, groups, N)."""

    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None = None
    z: Tensor | None = None
    delta_bias: Tensor | None = None
    softplus: bool = False
    state: Tensor | None = None
    want_state: bool = False
    cu_seqlens: Tensor | None = None


class ConvCall(NamedTuple):
    """A step has no time axis, and its state may hold more than the K - 1 steps that it needs."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    silu: bool = False
    state: Tensor | None = None
    want_state: bool = False
    cu_seqlens: Tensor | None = None


TrainingScanCall = autograd.training_call(ScanCall)  # a scan that also returns its checkpoints
ScanBackwardCall = autograd.backward_call(ScanCall, "dy", "dfinal", "checkpoints")
ConvBackwardCall = autograd.backward_call(ConvCall, "dy", "dfinal")


def is_backward(call: Any) -> bool:
    return hasattr(call, "dy")


def checkpoint_interval(dtype: torch.dtype) -> int:
    return INTERVAL_BYTES // dtype.itemsize


def checkpoint_shape(call: ScanCall) -> tuple[int, int, int]:
    """The states before every step that is a multiple of the interval. They are returned flat."""
    batch, channels, length = call.u.shape
    interval = checkpoint_interval(call.u.dtype)
    return batch, (length + interval - 1) // interval, channels * call.A.shape[1]


def scan_results(call: ScanCall) -> dict[str, Tensor]:
    u, dtype = call.u, working_dtype(call.u)
    results = {"y": empty_sequence(u)}
    if call.want_state:
        results["final"] = u.new_empty((count_sequences(u, call.cu_seqlens), *call.A.shape), dtype=dtype)
    if isinstance(call, TrainingScanCall):
        batch, boundaries, size = checkpoint_shape(call)
        results["checkpoints"] = u.new_empty(batch * boundaries * size, dtype=dtype)
    return results


def aggregate_segments(call: ScanCall) -> Any:
    """Into how many segments time is cut, so that enough aggregates are computed at once."""
    batch, channels, length = call.u.shape
    wanted = _AGGREGATE_ROWS // torch.sym_max(batch * channels, 1)
    return torch.sym_max(torch.sym_min(wanted, length // _LEAST_AGGREGATE_STEPS), 1)


def aggregates(call: ScanCall) -> dict[str, Tensor]:
    """See scan_aggregate.cu. They are reverse ones if the call has `dy`."""
    shape = (call.u.shape[0], aggregate_segments(call), call.A.shape[0], call.A.shape[1] + 1)
    return {"aggregates": call.u.new_empty(shape, dtype=working_dtype(call.u))}


def conv_results(call: ConvCall) -> dict[str, Tensor]:
    x, (channels, taps) = call.x, call.weight.shape
    results = {"y": empty_sequence(x)}
    if call.want_state:
        results["final"] = x.new_empty((count_sequences(x, call.cu_seqlens), channels, taps - 1))
    return results


def step_results(call: Any) -> dict[str, Tensor]:
    return {"y": empty_sequence(call[0]), "final": call.state.new_empty(call.state.shape)}


def gradients(call: Any) -> dict[str, Tensor]:
    """Each is named after its input. Those of the activations have their inputs' layouts."""
    named = {call._fields[i]: call[i] for i in autograd.inputs(call)}
    return {
        f"d{name}": empty_sequence(x) if name in ("x", "u", "delta", "z") else x.new_empty(x.shape)
        for name, x in named.items()
    }


def token_as_sequence(call: Any, state: Tensor | None) -> ScanCall:
    u, delta, B, C, z = [None if x is None else x[..., None] for x in (call.u, call.delta, call.B, call.C, call.z)]
    return type(call)(u, delta, call.A, B, C, call.D, z, call.delta_bias, call.softplus, state, True)


def shift_token_in(call: Any) -> tuple[ConvCall, Tensor]:
    """Return a step as a sequence of one, on a copy of its state, and the state after it."""
    extended = torch.cat([call.state, call.x[..., None].to(call.state.dtype)], 2)
    history = extended[..., -call.weight.shape[1] : -1]
    return ConvCall(call.x[..., None], call.weight, call.bias, call.silu, history), extended[..., 1:]
