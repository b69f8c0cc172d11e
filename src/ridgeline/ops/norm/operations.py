"""The family's operations: each joins its kernel to its PyTorch fallback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ridgeline.ops.norm import calls, portable, routes
from ridgeline.ops.norm.calls import GatedBackwardCall, GatedCall, NormBackwardCall, NormCall, ToFP8Call
from ridgeline.ops.norm.kernels import gated, rms_norm
from ridgeline.runtime import device as devices
from ridgeline.runtime.dispatch import Operation, as_list, unchecked

_WEIGHT = NormCall._fields.index("weight")


def _too_wide(call: Any) -> str | None:
    return routes.why_no_kernel(call[0].shape[-1])


def _gradients(call: NormCall, wanted: list[int], gradients: Sequence[Any]) -> list[Any]:
    """`call.x` is the sum here. Its two terms have the same gradient."""
    dy, dh = (*gradients, None)[:2]
    dx, rounded, dweight = dh, None, None
    if dy is not None:
        backward = NormBackwardCall(call.x, call.weight, dy, dh, call.eps, call.eps_outside, _WEIGHT in wanted)
        if dy.dtype == call.x.dtype:
            dx, dweight = (*NORM_BACKWARD(backward, unchecked), None)[:2]
        else:
            rounded, dx, dweight = (*BOTH_BACKWARD(backward, unchecked), None)[:3]
    return [(dx if rounded is None else rounded, dweight, dx)[i] for i in wanted]


NORM_BACKWARD = Operation(
    "rms_norm_gradients",
    NormBackwardCall,
    plan=lambda call, _: rms_norm.plan_backward(call, calls.gradients),
    portable=portable.rms_norm_backward,
    allocate=as_list(calls.gradients),
    why_no_kernel=_too_wide,
)
BOTH_BACKWARD = Operation(
    "rms_norm_both_gradients",
    NormBackwardCall,
    plan=lambda call, _: rms_norm.plan_backward(call, calls.both_gradients),
    portable=portable.both_gradients,
    allocate=as_list(calls.both_gradients),
    why_no_kernel=_too_wide,
)
NORM = Operation(
    "rms_norm",
    NormCall,
    plan=lambda call, _: rms_norm.plan_forward(call, fp8=False),
    portable=portable.rms_norm,
    allocate=as_list(calls.results),
    why_no_kernel=_too_wide,
    gradients=_gradients,
)
NORM_FP8 = Operation(
    "rms_norm_fp8",
    NormCall,
    plan=lambda call, _: rms_norm.plan_forward(call, fp8=True),
    portable=portable.rms_norm_fp8,
    allocate=as_list(calls.fp8_results),
    why_no_kernel=lambda call: routes.why_no_fp8_kernel(call.x.shape[-1], routes.WIDEST, devices.gpu(call.x.device)),
)
TO_FP8 = Operation(
    "to_fp8",
    ToFP8Call,
    plan=lambda call, _: rms_norm.plan_to_fp8(call),
    portable=portable.to_fp8,
    allocate=as_list(calls.fp8_rows),
    why_no_kernel=lambda call: routes.why_no_fp8_kernel(
        call.x.shape[-1], routes.WIDEST_TO_FP8, devices.gpu(call.x.device)
    ),
)


def _group_too_wide(call: Any) -> str | None:
    return routes.why_no_gated_kernel(call.x.shape[-1] // call.groups)


def _gated_gradients(call: GatedCall, wanted: list[int], gradients: Sequence[Any]) -> list[Any]:
    if gradients[0] is None:
        return [None] * len(wanted)
    dz, dx, dweight = GATED_BACKWARD(GatedBackwardCall(*call, gradients[0], False), unchecked)
    return [(dx, dz, dweight)[i] for i in wanted]


GATED_BACKWARD = Operation(
    "gated_rms_norm_backward",
    GatedBackwardCall,
    plan=lambda call, _: gated.plan_backward(call),
    portable=portable.gated_backward,
    allocate=as_list(calls.gated_gradients),
    why_no_kernel=_group_too_wide,
)
GATED = Operation(
    "gated_rms_norm",
    GatedCall,
    plan=lambda call, _: gated.plan_forward(call),
    portable=portable.gated,
    allocate=as_list(calls.gated_results),
    why_no_kernel=_group_too_wide,
    gradients=_gated_gradients,
)
