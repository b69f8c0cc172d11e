"""Plan launches of backward.cu, or of the short block's own kernel, and the sums that follow."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.hyena import backward_routes, calls
from ridgeline.ops.hyena.backward_routes import BackwardRoute
from ridgeline.ops.hyena.calls import CHECKPOINT_STEPS
from ridgeline.ops.hyena.kernels import arguments, filters, short_block
from ridgeline.ops.hyena.routes import TILE, Features
from ridgeline.runtime import device as devices
from ridgeline.runtime import reduction
from ridgeline.runtime.launch import WARP, Kernel, Planner, integers, kernel_name
from ridgeline.runtime.layouts import is_channel_last
from ridgeline.runtime.operands import ensure_layout, map_arguments
from ridgeline.runtime.plans import Implementation

_ALIASES = {"y": "dy", "new_state": "dfinal", "new_short_state": "dshort_final", "carries": "state_gradients"}
_WEIGHTS = ("weights", "log_poles", "skip", "bias", "short_weight", "short_bias")


@cache
def kernel_for(route: BackwardRoute, features: Features, states_only: bool = False) -> Kernel:
    return Kernel(
        Path(__file__).with_suffix(".cu"),
        route.warps * WARP,
        backward_routes.shared_bytes(route, features),
        name=kernel_name(
            arguments.operation_name(features), "backward", route.name, features.element, states_only=states_only
        ),
        ELEMENT=features.element,
        MODAL=features.modal,
        GATED=features.gated,
        VALUED=features.valued,
        BLOCKS=route.blocks,
        CHANNEL_LAST=route.name == "channel_last",
        WARPS=route.warps,
        WARP_CHANNELS=1,
        STAGES=route.stages,
        BLOCKS_PER_SM=route.blocks_per_sm,
        STATES_ONLY=states_only,
        **arguments.stream_parameters(features),
    )


def route_of(call: Any) -> BackwardRoute | None:
    """Return the route of a call, or None if no single kernel takes it."""
    if call[0].numel() == 0:
        return None
    channels, length = calls.extents(call)
    shape = backward_routes.Shape(len(call[0]), channels, length, call.weights.shape[1], call.cu_seqlens is not None)
    gpu = devices.gpu(call[0].device)
    return short_block.route_of(call, shape) or backward_routes.choose(
        gpu, arguments.features_of(call), arguments.takes_channel_last(call), shape
    )


def _floats(call: Any, *shape: int) -> Tensor:
    return call[0].new_empty(shape, dtype=torch.float32)


def _state_gradients(call: Any, route: BackwardRoute) -> dict[str, Tensor]:
    shape = (calls.extents(call)[0], route.ctas, call.weights.shape[1])
    return {"state_gradients": _floats(call, *shape)} if route.has_aggregates else {}


def _fills_one_tile(call: Any) -> bool:
    """Whether a modal filter is spared its checkpoints if tiles begin with their rows, and not with cache lines."""
    return call.log_poles is not None and call.cu_seqlens is None and CHECKPOINT_STEPS < calls.extents(call)[1] <= TILE


def _launch(planner: Planner, call: Any, route: BackwardRoute, states_only: bool) -> None:
    if route.name == "short_block":
        return short_block.launch(planner, call, route)
    names = ("dx2", "dx1", "dv", "dstate", "dshort_state", *(f"{name}_partials" for name in _WEIGHTS))
    own = [
        *(arguments.array(planner, call, name) for name in names),
        integers(route.steps, not arguments.takes_channel_last(call) and not _fills_one_tile(call)),
    ]
    compiled = replace(route, ctas=1, steps=0, has_aggregates=False)
    for aggregates_only in (True, False) if route.has_aggregates else (False,):
        kernel = kernel_for(compiled, arguments.features_of(call), states_only or aggregates_only)
        fields = arguments.params(planner, call, _ALIASES, route.ctas, aggregates_only)
        planner.launch(kernel, route.grid(calls.extents(call)[0]), *fields, *own)


def _with_gradient_like_output(call: Any) -> Any:
    dense = call.dy.new_empty(call.dy.shape) if calls.is_block(call) else calls.empty_sequence(call.x1)
    return call._replace(dy=dense.copy_(call.dy))


def _runs_across_the_grain(call: Any) -> bool:
    axis = 1 if not calls.is_block(call) and is_channel_last(call.x1) else -1
    return call.dy.shape[axis] > 1 and call.dy.stride(axis) != 1


def plan(call: Any, states_only: bool = False) -> Implementation | None:
    """Plan the gradients of all inputs, or with `states_only` that of a modal filter's initial state."""
    route = route_of(call)
    if route is None:
        return None
    if _runs_across_the_grain(call):  # a copy costs less than loading it an element at a time
        return map_arguments(call, _with_gradient_like_output, partial(plan, states_only=states_only))
    if states_only:
        planner = Planner(call, {"dstate": calls.aggregate(call)[0]}, _state_gradients(call, route))
        _launch(planner, call, route, states_only)
        return planner.plan()
    if route.name == "short_block":
        return ensure_layout(call, short_block.REQUIREMENTS, partial(_plan_gradients, route))
    return _plan_gradients(route, call)


def _plan_gradients(route: BackwardRoute, call: Any) -> Implementation:
    (channels, length), scratch = calls.extents(call), _state_gradients(call, route)
    # Each weight as (rows, columns). All CTAs of all the channels that share a row have a part in it.
    weights = {
        name: w.view(len(w), -1) if w.dim() == 1 else w
        for name in _WEIGHTS
        if (w := getattr(call, name, None)) is not None
    }
    for name, weight in weights.items():
        parts = route.ctas * max(channels, len(weight))
        scratch[f"{name}_partials"] = _floats(call, parts, 1, reduction.padded(weight.shape[1]))
    is_saved = getattr(call, "checkpoints", None) is not None
    needs_checkpoints = (
        call.log_poles is not None and length > CHECKPOINT_STEPS and not (is_saved or _fills_one_tile(call))
    )
    forward = filters.checkpoint_route(call) if needs_checkpoints else None
    if forward is not None:
        scratch["checkpoints"] = calls.checkpoints(call)
        scratch |= filters.scratch_for(call, forward)

    planner = Planner(call, calls.gradients(call), scratch)
    if forward is not None:
        filters.launch(planner, call, forward, {}, states_only=True, saves_checkpoints=True)
    _launch(planner, call, route, states_only=False)
    jobs = []
    for name, weight in weights.items():
        target = planner.array(f"d{name}", lambda w: w.view(len(w), 1, -1), reverse=name == "weights" and call.reverse)
        parts = len(scratch[f"{name}_partials"]) // len(weight)
        jobs.append(reduction.Job(planner.array(f"{name}_partials"), target, parts, len(weight), 1, weight.shape[1]))
    reduction.launch(planner, jobs)
    return planner.plan()
