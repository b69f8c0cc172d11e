"""Plan launches of batched_step.cu."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import torch

from ridgeline.ops.hyena import calls, routes
from ridgeline.ops.hyena.kernels import arguments
from ridgeline.runtime.launch import ELEMENT_NAMES, VECTOR_BYTES, WARP, Kernel, Planner, divisor, kernel_name
from ridgeline.runtime.plans import Implementation

_ARRAYS = ("z", "y", "short_weight", "short_state", "weights", "log_poles", "skip", "state")
_THREADS = routes.BATCHED_STEP_THREADS


@cache
def kernel_for(dtype: torch.dtype, modal: bool, size: int) -> Kernel:
    element, history = ELEMENT_NAMES[dtype], 0 if modal else size - 1
    shared_bytes = _THREADS * history * dtype.itemsize + _THREADS // WARP * VECTOR_BYTES
    source, name = Path(__file__).with_suffix(".cu"), kernel_name("hyena", "modal" if modal else "fir", "batched_step")
    return Kernel(
        source, _THREADS, shared_bytes, name=name, ELEMENT=element, THREADS=_THREADS, MODAL=modal, TERMS=size, PDL=1
    )


def takes(call: Any) -> bool:
    """The call is a step in place."""
    if not calls.is_block(call) or call.z.dim() != 2 or call.reverse:
        return False
    if not routes.takes_batched_step(arguments.features_of(call), arguments.shape_of(call)):
        return False
    inner = torch.float32 if call.log_poles is not None else call.z.dtype
    operands = [(each, call.z.dtype) for each in (call.short_weight, call.short_state, call.skip)]
    operands += [(each, inner) for each in (call.weights, call.log_poles, call.state)]
    return all(each is None or (each.dtype == dtype and each.is_contiguous()) for each, dtype in operands)


def is_aligned(call: Any) -> bool:
    poles = 0 if call.log_poles is None else call.log_poles.data_ptr()
    return (call.state.data_ptr() | call.weights.data_ptr() | poles) % VECTOR_BYTES == 0


def plan(call: Any) -> Implementation:
    planner, (rows, channels, _, size) = Planner(call, {"y": calls.block_results(call)[0]}), arguments.shape_of(call)
    planner.launch(
        kernel_for(call.z.dtype, call.log_poles is not None, size),
        rows * channels // _THREADS,
        *map(planner.array, _ARRAYS),
        divisor(channels // _THREADS) + divisor(channels // len(call.weights)),
    )
    return planner.plan()
