"""The checks of each kind of call, in the names that users know."""

from __future__ import annotations

from torch import Tensor

from ridgeline.ops.hyena.calls import BlockCall, FftCall, FilterCall, ModalFilterCall
from ridgeline.runtime import checks
from ridgeline.runtime.layouts import SEQUENCE_AXES


def filter_rows(name: str, rows: Tensor, x: Tensor, channels: int, axis: str) -> None:
    checks.parameter(name, rows, x)
    if rows.dim() != 2 or rows.shape[1] == 0:
        raise ValueError(f"{name} has shape {tuple(rows.shape)}, expected (groups, {axis}) with {axis} at least 1")
    groups = rows.shape[0]
    if (channels % groups if groups > 0 else channels) != 0:
        raise ValueError(f"{name} has {groups} groups, expected a divisor of the {channels} channels")


def _inner_filter(call: FilterCall | BlockCall, channels: int, length: int, state_name: str) -> int:
    """Check what filters and blocks share, and return the number of sequences."""
    x, weights = call[0], call.weights
    if call.log_poles is None:
        filter_rows("taps", weights, x, channels, "K")
        size, axis = weights.shape[1] - 1, "K - 1"
    else:
        filter_rows("residues", weights, x, channels, "modes")
        checks.optional("log_poles", call.log_poles, x, weights.shape, "the residues' shape")
        size, axis = weights.shape[1], "modes"
    checks.optional("skip", call.skip, x, (channels,), "(channels,)")
    checks.padding_mask(call.mask, x, x.shape[0], length)
    sequences = checks.sequences(call.cu_seqlens, x, length)
    checks.optional(state_name, call.state, x, (sequences, channels, size), f"(sequences, channels, {axis})")
    return sequences


def _updated_state(name: str, call: FilterCall | BlockCall) -> None:
    checks.writable(name, call.state)
    if call.log_poles is not None:
        checks.working_precision(name, call.state, call[0])


def streams(x1: Tensor, x2: Tensor | None, v: Tensor | None, axes: tuple[str, ...] = SEQUENCE_AXES) -> None:
    checks.leader("x1", x1, *axes)
    checks.alike("x2", x2, x1)
    checks.alike("v", v, x1)


def filter_sequence(call: FilterCall) -> None:
    streams(call.x1, call.x2, call.v)
    _inner_filter(call, call.x1.shape[1], call.x1.shape[2], "initial_state")


def filter_step(call: FilterCall) -> None:
    streams(call.x1, call.x2, call.v, SEQUENCE_AXES[:2])
    _inner_filter(call, call.x1.shape[1], 1, "state")
    _updated_state("state", call)


def _block(call: BlockCall, length: int) -> None:
    z, columns = call.z, call.z.shape[-1]
    checks.parameter("short_weight", call.short_weight, z)
    if columns != call.short_weight.shape[0]:
        raise ValueError(f"z has {columns} columns, expected 3 * channels = {call.short_weight.shape[0]}")
    checks.optional("short_bias", call.short_bias, z, (columns,), "(3 * channels,)")
    history = (_inner_filter(call, columns // 3, length, "the inner state"), columns, call.short_weight.shape[1] - 1)
    checks.optional("the short state", call.short_state, z, history, "(sequences, 3 * channels, short_taps - 1)")


def block_sequence(call: BlockCall) -> None:
    checks.leader("z", call.z, "batch", "length", "3 * channels")
    _block(call, call.z.shape[1])


def block_step(call: BlockCall) -> None:
    checks.leader("z", call.z, "batch", "3 * channels")
    _block(call, 1)
    checks.writable("the short state", call.short_state)
    _updated_state("the inner state", call)


def fft_conv(call: FftCall) -> None:
    u = call.u
    checks.leader("u", u, *SEQUENCE_AXES)
    filter_rows("h", call.h, u, u.shape[1], "K")
    checks.optional("skip", call.skip, u, (u.shape[1],), "(channels,)")
    if call.gate is not None:
        checks.alike("gate", call.gate, u)


def modal_filter(call: ModalFilterCall) -> None:
    residues = call.residues
    checks.leader("residues", residues, "groups", "modes")
    filter_rows("residues", residues, residues, residues.shape[0], "modes")
    checks.parameter("log_poles", call.log_poles, residues)
    checks.shape("log_poles", call.log_poles, residues.shape, "the residues' shape")
    checks.optional("t", call.times, residues, (call.length,), "(length,)")
