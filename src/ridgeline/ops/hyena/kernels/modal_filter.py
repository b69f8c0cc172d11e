"""Plan launches of modal_filter.cu and modal_filter_backward.cu."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.hyena.calls import ModalFilterCall, gradients, modal_filter_results
from ridgeline.runtime import reduction
from ridgeline.runtime.launch import Kernel, Planner, ceil_div, integers, kernel_name
from ridgeline.runtime.operands import map_arguments
from ridgeline.runtime.plans import Implementation
from ridgeline.runtime.rates import finite_rates

_THREADS = 128
_PASSES = 64
_OWN = 4
_MODE_BLOCK_BYTES = 64

KERNEL = Kernel(
    Path(__file__).with_suffix(".cu"),
    _THREADS,
    (_PASSES + 1) * _MODE_BLOCK_BYTES,
    name=kernel_name("modal_filter_forward"),
    THREADS=_THREADS,
    PASSES=_PASSES,
    OWN=_OWN,
)
_BACKWARD_PASSES = 256
_BACKWARD_OWN = 2
BACKWARD = Kernel(
    Path(__file__).with_name("modal_filter_backward.cu"),
    _THREADS,
    (_BACKWARD_PASSES + 9) * _MODE_BLOCK_BYTES,
    name=kernel_name("modal_filter_backward"),
    THREADS=_THREADS,
    PASSES=_BACKWARD_PASSES,
    OWN=_BACKWARD_OWN,
    BATCH=8,
    BLOCKS_PER_SM=3,
)


def plan(call: ModalFilterCall) -> Implementation:
    groups, modes = call.residues.shape
    blocks = groups * ceil_div(call.length, _PASSES * _THREADS * _OWN)
    planner = Planner(call, {"h": modal_filter_results(call)[0]})
    arrays = map(planner.array, ("residues", "log_poles", "times", "h"))
    planner.launch(KERNEL, blocks, *arrays, integers(modes, call.length))
    return planner.plan()


def _times_gradient(call: Any) -> Tensor:
    rates = finite_rates(call.log_poles.float())
    slopes = ModalFilterCall(call.residues.float() * rates, rates, call.length, call.times)
    return plan(slopes)(slopes)[0].mul_(call.dy).sum(0).to(call.times.dtype)


def plan_backward(call: Any) -> Implementation:
    if call.length > 1 and call.dy.stride(1) != 1:
        return map_arguments(call, lambda call: call._replace(dy=call.dy.contiguous()), plan_backward)
    (groups, modes), names = call.residues.shape, ("residues", "log_poles")
    parts = ceil_div(call.length, _BACKWARD_PASSES * _THREADS * _BACKWARD_OWN)
    shape = (groups * parts, 1, reduction.padded(modes))
    scratch = {f"{name}_partials": call.dy.new_empty(shape, dtype=torch.float32) for name in names}
    planner = Planner(call, gradients(call._replace(times=None)), scratch)
    arrays = map(planner.array, (*names, "times", "dy", *scratch))
    planner.launch(BACKWARD, groups * parts, *arrays, integers(modes, call.length))
    targets = {name: planner.array(f"d{name}", lambda whole: whole[:, None]) for name in names}
    reduction.launch(
        planner, [reduction.Job(planner.array(f"{n}_partials"), targets[n], parts, groups, 1, modes) for n in names]
    )
    run = planner.plan()
    return run if call.times is None else lambda call: [*run(call), _times_gradient(call)]
