"""The family's operations: each joins its kernels to its PyTorch fallback."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ridgeline.ops.mamba import calls, portable, routes, wide_conv
from ridgeline.ops.mamba.calls import ConvCall, ScanCall
from ridgeline.ops.mamba.kernels import conv, scan, steps
from ridgeline.runtime import autograd
from ridgeline.runtime.dispatch import Operation, as_list, needs_gradients, unchecked
from ridgeline.runtime.operands import map_arguments

_SCHEMA_NAMES = {"checkpoints": "kept"}


def _too_many_states(call: ScanCall) -> str | None:
    states = call.A.shape[1]
    return f"the kernels take up to {routes.MAX_STATES} states, got {states}" if states > routes.MAX_STATES else None


def _with_checkpoints(call: Any) -> Any:
    """A scan that was traced without gradients has saved none."""
    if call.checkpoints is not None:
        return call
    return call._replace(checkpoints=TRAINING_SCAN(calls.TrainingScanCall(*call[: call.own_fields]), unchecked)[-1])


def _scan(name: str, call_type: Any, **options: Any) -> Operation:
    return Operation(
        name,
        call_type,
        plan=lambda call, _: scan.plan_forward(call),
        portable=portable.scan,
        allocate=as_list(calls.scan_results),
        why_no_kernel=_too_many_states,
        backward=SCAN_BACKWARD,
        **options,
    )


def _aggregates(name: str, call_type: Any) -> Operation:
    return Operation(
        name,
        call_type,
        plan=lambda call, _: scan.plan_aggregates(call),
        portable=portable.scan_aggregates,
        allocate=as_list(calls.aggregates),
        schema_names=_SCHEMA_NAMES,
        why_no_kernel=_too_many_states,
    )


SCAN_BACKWARD = Operation(
    "selective_scan_backward",
    calls.ScanBackwardCall,
    plan=lambda call, _: map_arguments(call, _with_checkpoints, scan.plan_backward),
    portable=lambda call: portable.scan_backward(_with_checkpoints(call)),
    allocate=as_list(calls.gradients),
    why_no_kernel=_too_many_states,
    schema_names=_SCHEMA_NAMES,
)
TRAINING_SCAN: Operation = _scan("keeping_selective_scan", calls.TrainingScanCall)
SCAN = _scan("selective_scan", ScanCall, training_forward=lambda _: TRAINING_SCAN, has_portable_backward=True)
SCAN_AGGREGATES = _aggregates("selective_scan_summaries", ScanCall)
SCAN_REVERSE_AGGREGATES = _aggregates("selective_scan_reverse_summaries", calls.ScanBackwardCall)
CONV_BACKWARD = Operation(
    "causal_conv1d_backward",
    calls.ConvBackwardCall,
    plan=lambda call, _: conv.plan_backward(call) or wide_conv.backward,
    portable=partial(autograd.recompute, ConvCall, portable.conv),
    allocate=as_list(calls.gradients),
)
CONV = Operation(
    "causal_conv1d",
    ConvCall,
    plan=lambda call, _: conv.plan_forward(call) or wide_conv.forward,
    portable=portable.conv,
    allocate=as_list(calls.conv_results),
    backward=CONV_BACKWARD,
    has_portable_backward=True,
)
SCAN_STEP = Operation(
    "selective_scan_step",
    ScanCall,
    plan=steps.plan_scan,
    portable=portable.scan_step,
    allocate=as_list(calls.step_results),
)
CONV_STEP = Operation(
    "causal_conv1d_step",
    ConvCall,
    plan=steps.plan_conv,
    portable=portable.conv_step,
    allocate=as_list(calls.step_results),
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
