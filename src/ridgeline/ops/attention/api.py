"""The family's functions. `decode` serves Ridgeline's decoding steps, and is not public."""

from __future__ import annotations

from torch import Tensor

from ridgeline.ops.attention import checks
from ridgeline.ops.attention.calls import DecodeCall, RotaryCall
from ridgeline.ops.attention.operations import DECODE, ROTARY
from ridgeline.runtime.dispatch import autocast, needs_gradients


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply a rotary position embedding, which pairs element `i` of each head with element `i + dim / 2`.

    A pair `(a, b)` becomes `(a * cos - b * sin, a * sin + b * cos)`, computed in float32 and rounded once. That is the
    convention of Evo 2, GPT-NeoX and transformers' Llama.

    Args:
        x: `(batch, length, heads, dim)`. A slice of a joint q, k and v projection is read in place.
        cos: `(length, dim / 2)` or `(batch, length, dim / 2)`. It may be float32 beside 16-bit input.
        sin: Likewise.
    """
    return ROTARY(RotaryCall(autocast(x), cos, sin, False, needs_gradients((cos, sin))), checks.rotary)[0]


def decode(call: DecodeCall) -> Tensor:
    """Return `(rows, query heads, dim)`, and update the cache in place.

    It reads all but q, k and v early, so the kernel just before it must have written nothing else of the call.
    """
    return DECODE(call, checks.decode, ("keys", "values"))[0]
