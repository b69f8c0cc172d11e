"""Argument checks."""

from __future__ import annotations

import torch

from ridgeline.ops.attention.calls import DecodeCall, RotaryCall
from ridgeline.runtime import checks

_INTEGERS = (("positions", torch.int64), ("counters", torch.int32))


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


def decode(call: DecodeCall) -> None:
    checks.leader("q", call.q, "rows", "query heads", "dim")
    checks.leader("keys", call.keys, "rows", "key heads", "capacity", "dim")
    (rows, query_heads, dim), (_, key_heads, capacity, _) = call.q.shape, call.keys.shape
    if 0 in (rows, query_heads, dim, key_heads, capacity) or query_heads % key_heads:
        raise ValueError(
            f"q has shape {tuple(call.q.shape)} and keys {tuple(call.keys.shape)}, "
            "expected no empty axis, and the same number of query heads for each key head"
        )
    for name, token in (("k", call.k), ("v", call.v)):
        checks.shape(name, checks.require_beside(name, token, call.q), (rows, key_heads, dim), "(rows, key heads, dim)")
    for name, cache in (("keys", call.keys), ("values", call.values)):
        checks.shape(name, cache, (rows, key_heads, capacity, dim), "(rows, key heads, capacity, dim)")
        if not checks.require_beside(name, cache, call.q).is_contiguous():
            raise ValueError(f"{name} has strides {cache.stride()}, expected a contiguous cache")
    for name, dtype in (*((each, call.q.dtype) for each in ("k", "v", "keys", "values")), *_INTEGERS):
        if (found := checks.require_beside(name, getattr(call, name), call.q).dtype) != dtype:
            raise TypeError(f"{name} has dtype {found}, expected {dtype}")
    checks.shape("positions", call.positions, (rows,), "(rows,)")
    checks.shape("counters", call.counters, (rows * query_heads,), "(rows * query heads,)")
    if call.cos is not None:
        pairs = min(call.cos.shape[-1], dim // 2)
        for name, table in (("cos", call.cos), ("sin", checks.require_tensor("sin", call.sin))):
            checks.optional(name, table, call.q, (capacity, pairs), "(capacity, at most dim / 2)")
    for name, weight in (("q_norm", call.q_norm), ("k_norm", call.k_norm)):
        checks.optional(name, weight, call.q, (dim,), "(dim,)")
