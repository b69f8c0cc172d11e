"""Check the family's calls."""

from __future__ import annotations

import math
from typing import Any

from ridgeline.ops.ssd import calls
from ridgeline.runtime import checks


def limits(dt_limit: Any) -> tuple[float, float]:
    if dt_limit is None:
        return -math.inf, math.inf
    if not (isinstance(dt_limit, (tuple, list)) and len(dt_limit) == 2):
        raise TypeError(f"dt_limit must be a pair of numbers (least, most), got {dt_limit!r}")
    if not dt_limit[0] <= dt_limit[1]:
        raise ValueError(f"dt_limit is {tuple(dt_limit)}, expected the least step and then the most")
    return float(dt_limit[0]), float(dt_limit[1])


def _common(call: Any, *leading: str) -> None:
    x, names = call.x, ", ".join(leading)
    checks.leader("x", x, *leading, "heads", "P")
    *outer, heads, channels = x.shape
    checks.parameter("dt", call.dt, x)
    checks.shape("dt", call.dt, (*outer, heads), f"({names}, heads)")
    checks.parameter("A", call.A, x)
    checks.shape("A", call.A, (heads,), "(heads,)")
    checks.parameter("B", call.B, x)
    if call.B.dim() != x.dim() or call.B.shape[-2] == 0 or heads % call.B.shape[-2]:
        raise ValueError(
            f"B has shape {tuple(call.B.shape)}, expected ({names}, groups, N) with groups dividing {heads} heads"
        )
    checks.parameter("C", call.C, x)
    for name in "BC":
        checks.shape(name, getattr(call, name), (*outer, *call.B.shape[-2:]), f"({names}, groups, N)")
    if call.D is not None:
        by_channel = checks.require_tensor("D", call.D).dim() > 1
        checks.optional(
            "D", call.D, x, (heads, channels) if by_channel else (heads,), "(heads, P)" if by_channel else "(heads,)"
        )
    checks.optional("dt_bias", call.dt_bias, x, (heads,), "(heads,)")


def sequence(call: calls.SsdCall) -> None:
    _common(call, "batch", "length")
    checks.sequences(call.cu_seqlens, call.x, call.x.shape[1])
    checks.optional("initial_state", call.state, call.x, calls.state_shape(call), "(sequences, heads, P, N)")


def step(call: calls.StepCall) -> None:
    _common(call, "batch")
    if call.z is not None:
        checks.alike("z", call.z, call.x)
    checks.optional(
        "state", checks.writable("state", call.state), call.x, calls.state_shape(call), "(batch, heads, P, N)"
    )
    checks.working_precision("state", call.state, call.x)
