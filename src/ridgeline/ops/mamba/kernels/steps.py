"""Plan launches of scan_step.cu and conv_step.cu."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from ridgeline.ops.mamba import calls
from ridgeline.ops.mamba.routes import QUAD
from ridgeline.runtime.launch import (
    ELEMENT_NAMES,
    WARP,
    Kernel,
    Planner,
    ceil_div,
    divisor,
    integers,
    kernel_name,
    next_power_of_two,
)
from ridgeline.runtime.plans import Implementation

_FOLDER = Path(__file__).parent
_THREADS = 128

CONV = Kernel(
    _FOLDER / "conv_step.cu", _THREADS, name=kernel_name("causal_conv1d_step"), THREADS=_THREADS, BURST=5, PDL=1
)


@cache
def scan_kernel(element: str, lanes: int) -> Kernel:
    return Kernel(
        _FOLDER / "scan_step.cu",
        _THREADS,
        name=kernel_name("selective_scan_step", element),
        THREADS=_THREADS,
        ELEMENT=element,
        LANES=lanes,
        PDL=1,
    )


def _planner(call: Any, updates: tuple[str, ...]) -> tuple[Planner, str]:
    """Also return the operand that receives the new state."""
    results = calls.step_results(call)
    return (Planner(call, {"y": results["y"]}), "state") if updates else (Planner(call, results), "final")


def plan_scan(call: Any, updates: tuple[str, ...]) -> Implementation:
    (planner, final), (batch, channels, states) = _planner(call, updates), call.state.shape
    fields = [*map(planner.array, ("u", "delta", "z", "y", "A", "D", "delta_bias", "state", final))]
    for name, matrix in (("B", call.B), ("C", call.C)):
        fields.append(planner.array(name, lambda x: x if x.dim() == 3 else x[:, None]))
        fields.append(divisor(channels // max(matrix.shape[1], 1) if matrix.dim() == 3 else channels))
    lanes = min(next_power_of_two(ceil_div(states, QUAD)), WARP)
    channel_tiles = ceil_div(channels * lanes, _THREADS)
    planner.launch(
        scan_kernel(ELEMENT_NAMES[call.u.dtype], lanes),
        batch * channel_tiles,
        *fields,
        divisor(channel_tiles),
        integers(channels, states, call.softplus),
    )
    return planner.plan()


def plan_conv(call: Any, updates: tuple[str, ...]) -> Implementation:
    (planner, final), (batch, channels, steps) = _planner(call, updates), call.state.shape
    arrays = map(planner.array, ("x", "y", "weight", "bias", "state", final))
    sizes = integers(batch, channels, call.weight.shape[1], steps, call.silu)
    planner.launch(CONV, ceil_div(batch * channels, _THREADS), *arrays, sizes)
    return planner.plan()
