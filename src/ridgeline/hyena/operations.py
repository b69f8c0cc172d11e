"""The family's operations: each joins its kernels to its portable path."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ridgeline.hyena import calls, portable, routes
from ridgeline.hyena.calls import BlockCall, FftCall, FilterCall, ModalFilterCall
from ridgeline.hyena.kernels import fft, filters, modal_filter
from ridgeline.runtime.dispatch import Implementation, Operation


def _why_no_kernel(call: FilterCall | BlockCall) -> str | None:
    if call.log_poles is not None and call.log_poles.shape[1] > routes.MAX_MODES:
        return f"the kernels take up to {routes.MAX_MODES} modes, got {call.log_poles.shape[1]}"
    return None


def _composed(run: Implementation, allocate: Callable[[Any], list[Tensor]], updates: tuple[str, ...]) -> Implementation:
    """Serve a call that no single kernel takes by the portable path's steps, with kernels doing the filtering."""

    def deliver(call: Any) -> list[Tensor]:
        found, results = run(call), allocate(call)
        targets = [results[0], *(getattr(call, field) for field in updates)] if updates else results
        for target, value in zip(targets, found, strict=True):
            target.copy_(value)
        return results[:1] if updates else results

    return deliver


def _convolve_slab(u: Tensor, taps: Tensor) -> Tensor:
    return fft.fft_conv(FftCall(u.flatten(1, 2), taps))[0].unflatten(1, u.shape[1:3])


def _plan_filter(call: FilterCall, updates: tuple[str, ...]) -> Implementation:
    if plan := filters.plan(call, updates):
        return plan
    return _composed(partial(portable.gated_filter, long_convolve=_convolve_slab), calls.filter_results, updates)


def _plan_block(call: BlockCall, updates: tuple[str, ...]) -> Implementation:
    if plan := filters.plan(call, updates):
        return plan
    run = partial(portable.block, run_filter=lambda part: _plan_filter(part, ())(part))
    return _composed(run, calls.block_results, updates)


FILTER = Operation(
    "hyena_filter",
    FilterCall,
    plan=_plan_filter,
    portable=portable.gated_filter,
    allocate=calls.filter_results,
    why_no_kernel=_why_no_kernel,
)
BLOCK = Operation(
    "hyena_block",
    BlockCall,
    plan=_plan_block,
    portable=portable.block,
    allocate=calls.block_results,
    why_no_kernel=_why_no_kernel,
)
FFT_CONV = Operation(
    "fft_conv", FftCall, plan=lambda *_: fft.fft_conv, portable=portable.fft_conv, allocate=calls.fft_results
)
MODAL_FILTER = Operation(
    "modal_filter",
    ModalFilterCall,
    plan=lambda call, _: modal_filter.plan(call),
    portable=portable.modal_filter,
    allocate=calls.modal_filter_results,
)
