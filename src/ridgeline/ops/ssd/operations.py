"""The family's operations: each joins its kernels to its PyTorch fallback."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from ridgeline.ops.ssd import calls, portable
from ridgeline.ops.ssd.kernels import launches
from ridgeline.runtime import autograd
from ridgeline.runtime.dispatch import Operation, as_list, without_autocast


def _by_autograd(call: Any) -> list[Tensor]:
    return [each.contiguous() for each in autograd.recompute(calls.SsdCall, portable.ssd, call)]


SSD_BACKWARD = Operation(
    "ssd_backward",
    calls.BackwardCall,
    plan=lambda call, _: launches.plan_backward(call) or partial(without_autocast, _by_autograd),
    portable=_by_autograd,
    allocate=as_list(calls.gradients),
)
SSD = Operation(
    "ssd",
    calls.SsdCall,
    plan=lambda call, _: launches.plan_forward(call) or partial(without_autocast, portable.ssd),
    portable=portable.ssd,
    allocate=as_list(calls.results),
    backward=SSD_BACKWARD,
    has_portable_backward=True,
)
STEP = Operation(
    "ssd_step", calls.StepCall, plan=launches.plan_step, portable=portable.step, allocate=as_list(calls.step_results)
)
AGGREGATE = Operation(
    "ssd_aggregate",
    calls.BackwardCall,
    plan=lambda call, _: launches.plan_aggregate(call) or partial(without_autocast, portable.aggregate),
    portable=portable.aggregate,
    allocate=as_list(calls.aggregate),
)
