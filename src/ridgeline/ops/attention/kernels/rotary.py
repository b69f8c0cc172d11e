"""Plan launches of rotary.cu."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from ridgeline.ops.attention import calls
from ridgeline.ops.attention.calls import RotaryCall
from ridgeline.runtime import launch
from ridgeline.runtime.launch import ELEMENT_NAMES, FRAGMENT, Kernel, Planner, ceil_div, divisor, integers, kernel_name
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation

_THREADS = 128
_HEADS = 2  # of a thread
LARGEST_TOKEN = 2**24  # values. With more, the indices within a tile of tokens would not fit 31 bits.


@cache
def kernel_for(element: str, cos: str, sin: str, whole: bool) -> Kernel:
    types: dict[str, Any] = {"ELEMENT": element, "COS": cos, "SIN": sin}
    source, name = Path(__file__).with_suffix(".cu"), kernel_name("rotary", element)
    return Kernel(source, _THREADS, name=name, **types, WHOLE=whole, THREADS=_THREADS, HEADS=_HEADS, PDL=1)


def _plan(call: RotaryCall, whole: bool) -> Implementation:
    planner, (batch, length, heads, dim) = Planner(call, calls.results(call)), call.x.shape
    head_threads = ceil_div(dim // 2, FRAGMENT)
    token_threads = head_threads * ceil_div(heads, _HEADS)

    def by_head(x: Tensor) -> Tensor:
        return x[..., 0]

    def by_token(table: Tensor) -> Tensor:
        return table.expand(batch, length, -1)

    if call.x.numel():
        planner.launch(
            kernel_for(*(ELEMENT_NAMES[each.dtype] for each in (call.x, call.cos, call.sin)), whole),
            ceil_div(batch * length, _THREADS) * token_threads,
            *(planner.array("x", by_head), planner.array("cos", by_token), planner.array("sin", by_token)),
            planner.array("y", by_head),
            integers(batch * length, length, heads, dim // 2, call.inverse),
            divisor(token_threads) + divisor(head_threads),
        )
    return planner.plan()


def plan(call: RotaryCall) -> Implementation:
    whole = call.cos.shape[-1] % FRAGMENT == 0
    dense = Requirement(launch.VECTOR_BYTES if whole else 1, as_rows=lambda tensor: tensor)
    return ensure_layout(call, dict.fromkeys(("x", "cos", "sin"), dense), lambda call: _plan(call, whole))
