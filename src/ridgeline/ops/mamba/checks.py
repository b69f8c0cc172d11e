"""The checks of each kind of call, in the names that users know."""

from __future__ import annotations

from torch import Tensor

from ridgeline.ops.mamba.calls import ConvCall, ScanCall
from ridgeline.runtime import checks
from ridgeline.runtime.layouts import SEQUENCE_AXES

_ACTIVATIONS = (None, "silu", "swish")


def is_silu(activation: str | None) -> bool:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, expected None, 'silu' or 'swish'")
    return activation is not None


def _matrix(name: str, matrix: Tensor, call: ScanCall) -> None:
    checks.parameter(name, matrix, call.u)
    (batch, channels, *time), states = call.u.shape, call.A.shape[1]
    if matrix.dim() == call.u.dim() + 1:
        groups = matrix.shape[1]
        if (channels % groups if groups > 0 else channels) != 0:
            raise ValueError(f"{name} has {groups} groups, expected a divisor of the {channels} channels")
        checks.shape(name, matrix, (batch, groups, states, *time), f"(batch, groups, N{', length' * len(time)})")
    elif time and matrix.dim() == 2:
        checks.shape(name, matrix, (channels, states), "(channels, N)")
    else:
        checks.shape(name, matrix, (batch, states, *time), f"(batch, N{', length' * len(time)})")


def _scan(call: ScanCall, axes: tuple[str, ...]) -> None:
    u, A = call.u, call.A
    checks.leader("u", u, *axes)
    checks.alike("delta", call.delta, u)
    if call.z is not None:
        checks.alike("z", call.z, u)
    if checks.require_tensor("A", A).is_complex():
        raise TypeError(f"A has dtype {A.dtype}, expected a real one: complex state spaces are not supported")
    checks.parameter("A", A, u)
    channels = u.shape[1]
    if A.dim() != 2 or A.shape[0] != channels or A.shape[1] == 0:
        raise ValueError(f"A has shape {tuple(A.shape)}, expected (channels, N) = ({channels}, N) with N at least 1")
    _matrix("B", call.B, call)
    _matrix("C", call.C, call)
    checks.optional("D", call.D, u, (channels,), "(channels,)")
    checks.optional("delta_bias", call.delta_bias, u, (channels,), "(channels,)")


def scan_sequence(call: ScanCall) -> None:
    _scan(call, SEQUENCE_AXES)
    sequences = checks.sequences(call.cu_seqlens, call.u, call.u.shape[2])
    checks.optional("initial_state", call.state, call.u, (sequences, *call.A.shape), "(sequences, channels, N)")


def scan_step_in_any_precision(call: ScanCall) -> None:
    """Other packages' caches may hold the state in 16 bits."""
    _scan(call, SEQUENCE_AXES[:2])
    state = checks.writable("state", call.state)
    checks.optional("state", state, call.u, (call.u.shape[0], *call.A.shape), "(batch, channels, N)")


def scan_step(call: ScanCall) -> None:
    scan_step_in_any_precision(call)
    checks.working_precision("state", call.state, call.u)


def _conv(call: ConvCall, axes: tuple[str, ...]) -> tuple[int, int]:
    """Return the channels and the steps of history."""
    x, weight = call.x, call.weight
    checks.leader("x", x, *axes)
    checks.parameter("weight", weight, x)
    channels = x.shape[1]
    if weight.dim() != 2 or weight.shape[0] != channels or weight.shape[1] == 0:
        expected = f"(channels, K) = ({channels}, K) with K at least 1"
        raise ValueError(f"weight has shape {tuple(weight.shape)}, expected {expected}")
    checks.optional("bias", call.bias, x, (channels,), "(channels,)")
    return channels, weight.shape[1] - 1


def conv_sequence(call: ConvCall) -> None:
    sizes = _conv(call, SEQUENCE_AXES)
    sequences = checks.sequences(call.cu_seqlens, call.x, call.x.shape[2])
    checks.optional("initial_state", call.state, call.x, (sequences, *sizes), "(sequences, channels, K - 1)")


def conv_step(call: ConvCall) -> None:
    channels, history = _conv(call, SEQUENCE_AXES[:2])
    state = checks.writable("state", call.state)
    steps = state.shape[2] if state.dim() == 3 and state.shape[2] > history else history
    checks.optional("state", state, call.x, (call.x.shape[0], channels, steps), "(batch, channels, K - 1 or more)")
