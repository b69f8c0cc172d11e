"""The family's operations: each joins its kernels to its PyTorch fallback."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.hyena import calls, fft_routes, portable, routes
from ridgeline.ops.hyena.calls import BlockCall, FftCall, FilterCall, ModalFilterCall
from ridgeline.ops.hyena.kernels import backward, fft, filters, modal_filter
from ridgeline.runtime import autograd
from ridgeline.runtime.dispatch import Operation, as_list, unchecked
from ridgeline.runtime.operands import map_arguments
from ridgeline.runtime.plans import Implementation

_GRADIENTS = as_list(calls.gradients)


def _why_no_kernel(call: Any) -> str | None:
    if call.log_poles is not None and call.log_poles.shape[1] > routes.MAX_MODES:
        return f"the kernels take up to {routes.MAX_MODES} modes, got {call.log_poles.shape[1]}"
    return None


def _composed(
    run: Implementation, allocate: Callable[[Any], list[Tensor]], updates: tuple[str, ...] = ()
) -> Implementation:
    """Serve a call that no single kernel takes by the PyTorch fallback's steps, with kernels doing the filtering."""

    def deliver(call: Any) -> list[Tensor]:
        found, results = run(call), allocate(call)
        targets = [results[0], *(getattr(call, field) for field in updates)] if updates else results
        for target, value in zip(targets, found, strict=True):
            target.copy_(value)
        return results[:1] if updates else results

    return deliver


def _convolve_chunk(u: Tensor, taps: Tensor) -> Tensor:
    return FFT_CONV(FftCall(u.flatten(1, 2), taps), unchecked)[0].unflatten(1, u.shape[1:3])


def _block_steps(call: Any) -> list[Tensor]:
    return portable.block(call, lambda part: FILTER(part, unchecked))


def _is_plain_convolution(call: Any) -> bool:
    """Whether `fft_conv` can stand for a gated filter."""
    if calls.is_block(call) or call.x1.dim() != 3 or call.want_state or call.reverse:
        return False
    options = (call.log_poles, call.state, call.cu_seqlens, call.mask, call.bias)
    return all(option is None for option in options) and call.weights.shape[1] <= fft_routes.MAX_TAPS


def _as_convolution(call: Any) -> calls.ValuedFftCall:
    return calls.ValuedFftCall(call.x1, call.weights, call.skip, call.x2, call.v)


def _backward_by_fft(call: Any) -> list[Tensor]:
    u = torch.mul(call.x1, call.v, out=calls.empty_sequence(call.x1))
    du, *weights, dx2 = FFT_BACKWARD(calls.FftBackwardCall(u, call.weights, call.skip, call.x2, call.dy), unchecked)
    return [torch.mul(du, call.v, out=u), dx2, du.mul_(call.x1), *weights]


def _with_checkpoints(run: Implementation) -> Implementation:
    return lambda call: [*run(call), calls.checkpoints(call)]


def _filters(
    name: str,
    call_type: Any,
    backward_type: Any,
    run: Implementation,
    steps: Implementation,
    allocate: Implementation,
    **options: Any,
) -> Operation:
    """Return the operation of a gated filter or a block. `steps` is its PyTorch fallback `run`, on kernels."""

    def plan_backward(call: Any, _: Any) -> Implementation:
        if direct := backward.plan(call):
            return direct
        if _is_plain_convolution(call) and call.x2 is not None and call.v is not None:
            return _backward_by_fft
        return _composed(partial(autograd.recompute, call_type, steps), _GRADIENTS)

    def plan(call: Any, updates: tuple[str, ...]) -> Implementation:
        if direct := filters.plan(call, updates):
            return direct
        return (
            map_arguments(call, _as_convolution, fft.plan)
            if _is_plain_convolution(call)
            else _composed(steps, allocate, updates)
        )

    gradients = Operation(
        f"{name}_gradients",
        backward_type,
        plan=plan_backward,
        portable=partial(autograd.recompute, call_type, run),
        allocate=_GRADIENTS,
        why_no_kernel=_why_no_kernel,
    )
    return Operation(
        name,
        call_type,
        plan=plan,
        portable=run,
        allocate=allocate,
        why_no_kernel=_why_no_kernel,
        backward=gradients,
        **options,
    )


def _aggregates(name: str, call_type: Any, backward_type: Any, run: Implementation) -> tuple[Operation, Operation]:
    """Return the operations that give a modal filter's final state alone, and its initial state's gradient alone."""

    def final(call: Any) -> list[Tensor]:
        return run(call._replace(want_state=True))[-1:]

    def initial(call: Any) -> list[Tensor]:
        return autograd.recompute(call_type, run, call, ["state"])

    shared: dict[str, Any] = {"allocate": calls.aggregate, "why_no_kernel": _why_no_kernel}
    return (
        Operation(
            f"{name}_summary",
            call_type,
            plan=lambda call, _: filters.plan_aggregate(call) or _composed(final, calls.aggregate),
            portable=final,
            **shared,
        ),
        Operation(
            f"{name}_reverse_summary",
            backward_type,
            plan=lambda call, _: backward.plan(call, states_only=True) or _composed(initial, calls.aggregate),
            portable=initial,
            **shared,
        ),
    )


FILTER = _filters(
    "hyena_filter",
    FilterCall,
    calls.FilterBackwardCall,
    portable.gated_filter,
    partial(portable.gated_filter, long_convolve=_convolve_chunk),
    calls.filter_results,
)
BLOCK = _filters(
    "hyena_block",
    BlockCall,
    calls.BlockBackwardCall,
    portable.block,
    _block_steps,
    calls.block_results,
    training_forward=lambda call: None if call.log_poles is None else TRAINING_BLOCK,
)
# Finding the checkpoints again would read the projection a second time. A filter's are cheap to find, and where its
# tiles begin depends on addresses, which may change between the passes.
TRAINING_BLOCK: Operation = Operation(
    "hyena_keeping_block",
    calls.TrainingBlockCall,
    plan=lambda call, _: filters.plan(call, ()) or _with_checkpoints(_composed(_block_steps, calls.block_results)),
    portable=_with_checkpoints(portable.block),
    allocate=_with_checkpoints(calls.block_results),
    why_no_kernel=_why_no_kernel,
    backward=BLOCK.backward,
)
FILTER_AGGREGATES = _aggregates("hyena_filter", FilterCall, calls.FilterBackwardCall, portable.gated_filter)
BLOCK_AGGREGATES = _aggregates("hyena_block", BlockCall, calls.BlockBackwardCall, portable.block)


def _why_no_transform(call: Any) -> str | None:
    taps = min(call.h.shape[1], call.u.shape[2])
    return f"the kernels take up to {fft_routes.MAX_TAPS} taps, got {taps}" if taps > fft_routes.MAX_TAPS else None


def _plan_fft(call: Any, _: Any) -> Implementation:
    if filters.route_of_convolution(call) is None:
        return fft.plan(call)
    return map_arguments(call, calls.as_filter, partial(filters.plan, updates=()))


def _plan_fft_backward(call: Any, _: Any) -> Implementation:
    def as_filter(call: Any) -> Any:
        return calls.FilterBackwardCall(*calls.as_filter(call), dy=call.dy)

    direct = backward.plan(as_filter(call))
    if direct is None:
        return fft.plan(call)

    def run(call: Any) -> list[Tensor]:
        du, *rest = direct(as_filter(call))
        return [du, *rest] if call.gate is None else [du, *rest[1:], rest[0]]

    return run


FFT_BACKWARD = Operation(
    "fft_conv_gradients",
    calls.FftBackwardCall,
    plan=_plan_fft_backward,
    portable=partial(autograd.recompute, FftCall, portable.fft_conv),
    allocate=_GRADIENTS,
    why_no_kernel=_why_no_transform,
)
FFT_CONV = Operation(
    "fft_conv",
    FftCall,
    plan=_plan_fft,
    portable=portable.fft_conv,
    allocate=calls.fft_results,
    why_no_kernel=_why_no_transform,
    backward=FFT_BACKWARD,
)
MODAL_FILTER = Operation(
    "modal_filter",
    ModalFilterCall,
    plan=lambda call, _: modal_filter.plan(call),
    portable=portable.modal_filter,
    allocate=calls.modal_filter_results,
    backward=Operation(
        "modal_filter_gradients",
        calls.ModalFilterBackwardCall,
        plan=lambda call, _: modal_filter.plan_backward(call),
        portable=partial(autograd.recompute, ModalFilterCall, portable.modal_filter),
        allocate=_GRADIENTS,
    ),
)
