"""Argument checks."""

from __future__ import annotations

from ridgeline.ops.attention.calls import RotaryCall
from ridgeline.runtime import checks


def rotary(call: RotaryCall) -> None:
    checks.leader("x", call.x, "batch", "length", "heads", "dim")
    batch, length, _, dim = call.x.shape
    if dim % 2:
        raise ValueError(f"x has shape {tuple(call.x.shape)}, expected an even dim, since values turn in pairs")
    for name, table in (("cos", call.cos), ("sin", call.sin)):
        checks.parameter(name, table, call.x)
        if table.dim() == 3:
            checks.shape(name, table, (batch, length, dim // 2), "(batch, length, dim / 2)")
        else:
            checks.shape(name, table, (length, dim // 2), "(length, dim / 2)")
