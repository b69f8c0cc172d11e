"""The family's operations: each joins its kernels to its portable path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ridgeline.mamba import calls, portable, routes, wide_conv
from ridgeline.mamba.calls import ConvCall, ScanCall
from ridgeline.mamba.kernels import conv, scan, steps
from ridgeline.runtime.dispatch import Operation, listed, needs_gradients, unchecked


def _too_many_states(call: ScanCall) -> str | None:
    states = call.A.shape[1]
    return f"the kernels take up to {routes.MAX_STATES} states, got {states}" if states > routes.MAX_STATES else None


SCAN_BACKWARD = Operation(
    "selective_scan_backward",
    ScanCall,
    plan=lambda call, _: scan.plan_backward(call),
    portable=portable.scan_backward,
    allocate=listed(calls.gradients),
    why_no_kernel=_too_many_states,
)
SCAN = Operation(
    "selective_scan",
    ScanCall,
    plan=lambda call, _: scan.plan_forward(call),
    portable=portable.scan,
    allocate=listed(calls.scan_results),
    why_no_kernel=_too_many_states,
    backward=SCAN_BACKWARD,
)
SCAN_SUMMARIES = Operation(
    "selective_scan_summaries",
    ScanCall,
    plan=lambda call, _: scan.plan_summaries(call),
    portable=portable.scan_summaries,
    allocate=listed(calls.summaries),
    why_no_kernel=_too_many_states,
)
CONV_BACKWARD = Operation(
    "causal_conv1d_backward",
    ConvCall,
    plan=lambda call, _: conv.plan_backward(call) or wide_conv.backward,
    portable=portable.conv_backward,
    allocate=listed(calls.gradients),
)
CONV = Operation(
    "causal_conv1d",
    ConvCall,
    plan=lambda call, _: conv.plan_forward(call) or wide_conv.forward,
    portable=portable.conv,
    allocate=listed(calls.conv_results),
    backward=CONV_BACKWARD,
)
SCAN_STEP = Operation(
    "selective_scan_step",
    ScanCall,
    plan=steps.plan_scan,
    portable=portable.scan_step,
    allocate=listed(calls.step_results),
)
CONV_STEP = Operation(
    "causal_conv1d_step",
    ConvCall,
    plan=steps.plan_conv,
    portable=portable.conv_step,
    allocate=listed(calls.step_results),
)


def scan_step(call: Any, check: Callable[[Any], None]) -> Tensor:
    """Run one token in place. With gradients it is a sequence of one, which has a backward kernel."""
    if not needs_gradients(call):
        return SCAN_STEP(call, check, ("state",))[0]
    check(call)
    y, final = SCAN(calls.token_as_sequence(call, call.state.clone()), unchecked)
    call.state.copy_(final)
    return y[..., 0]


def conv_step(call: Any, check: Callable[[Any], None]) -> Tensor:
    """Like `scan_step`."""
    if not needs_gradients(call):
        return CONV_STEP(call, check, ("state",))[0]
    check(call)
    sequence, shifted = calls.shift_token_in(call)
    y = CONV(sequence, unchecked)[0]
    call.state.copy_(shifted)
    return y[..., 0]
