"""Checks of the arguments that the Hyena operations share."""

from __future__ import annotations

from torch import Tensor

from ridgeline.hyena.results import working_dtype
from ridgeline.runtime import checks
from ridgeline.runtime.dispatch import autocast


def streams(x1: Tensor, x2: Tensor, v: Tensor, *axes: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three streams as autocast leaves them."""
    x1, x2, v = autocast(x1), autocast(x2), autocast(v)
    checks.leader("x1", x1, *axes)
    checks.alike("x2", x2, x1)
    checks.alike("v", v, x1)
    return x1, x2, v


def modes(residues: Tensor, log_poles: Tensor) -> None:
    checks.leader("residues", residues, "groups", "modes")
    filter_rows("residues", residues, residues, residues.shape[0], "modes")
    checks.parameter("log_poles", log_poles, residues)
    checks.shape("log_poles", log_poles, residues.shape, "the residues' shape")


def filter_rows(name: str, rows: Tensor, x: Tensor, channels: int, axis: str) -> None:
    checks.parameter(name, rows, x)
    shape = rows.shape
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"{name} has shape {tuple(shape)}, expected (groups, {axis}) with {axis} at least 1")
    if channels % shape[0] if shape[0] else channels:
        raise ValueError(f"{name} has {shape[0]} groups, expected a divisor of the {channels} channels")


def inner_filter(
    x: Tensor,
    sequences: int,
    channels: int,
    weights: Tensor,
    log_poles: Tensor | None,
    skip: Tensor | None,
    state: Tensor | None,
    state_name: str,
) -> None:
    if log_poles is None:
        filter_rows("taps", weights, x, channels, "K")
    else:
        filter_rows("residues", weights, x, channels, "modes")
        checks.optional("log_poles", log_poles, x, weights.shape, "the residues' shape")
    checks.optional("skip", skip, x, (channels,), "(channels,)")
    if state is not None:
        size, axis = (weights.shape[1] - 1, "K - 1") if log_poles is None else (weights.shape[1], "modes")
        checks.optional(state_name, state, x, (sequences, channels, size), f"(sequences, channels, {axis})")


def step_state(name: str, state: Tensor | None, x: Tensor, modal: bool) -> Tensor:
    state = checks.require_tensor(name, state)
    checks.writable(name, state)
    if modal and state.dtype != working_dtype(x):
        raise TypeError(f"{name} has dtype {state.dtype}, expected {working_dtype(x)} beside {x.dtype} input")
    return state
