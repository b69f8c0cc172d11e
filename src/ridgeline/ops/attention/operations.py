"""The family's operations: each joins its kernel to its PyTorch fallback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ridgeline.ops.attention import calls, portable, routes
from ridgeline.ops.attention.calls import DecodeCall, RotaryCall
from ridgeline.ops.attention.kernels import decode, rotary
from ridgeline.runtime.dispatch import Operation, as_list, unchecked


def _gradients(call: RotaryCall, wanted: list[int], gradients: Sequence[Any]) -> list[Any]:
    """The inverse rotation is a differentiable call too, so there are derivatives of every order."""
    if (dy := gradients[0]) is None:
        return [None] * len(wanted)
    found = ROTARY(call._replace(x=dy, inverse=not call.inverse), unchecked)
    tables = portable.table_gradients(call, dy) if call.trains_tables else []
    return [(*found, *tables)[i] for i in wanted]


def _why_no_kernel(call: RotaryCall) -> str | None:
    is_large = call.x.shape[2] * call.x.shape[3] > rotary.LARGEST_TOKEN
    return f"a token has more than {rotary.LARGEST_TOKEN} values" if is_large else None


ROTARY = Operation(
    "rotary",
    RotaryCall,
    plan=lambda call, _: rotary.plan(call),
    portable=portable.rotary,
    allocate=as_list(calls.results),
    why_no_kernel=_why_no_kernel,
    gradients=_gradients,
)
DECODE = Operation(
    "decode_attention",
    DecodeCall,
    plan=decode.plan,
    portable=portable.decode,
    allocate=as_list(calls.decode_results),
    why_no_kernel=lambda call: routes.why_no_kernel(call.q.shape[2]),
)
