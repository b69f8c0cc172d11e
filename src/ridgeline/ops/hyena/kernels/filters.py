"""Plan launches of time_contiguous.cu, channel_last.cu and step.cu."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.hyena import calls, routes
from ridgeline.ops.hyena.kernels import arguments, batched_step
from ridgeline.ops.hyena.routes import Features, Route
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import WARP, Kernel, Planner, kernel_name
from ridgeline.runtime.plans import Implementation, by_key

_PACKED_WAVES = 4


@cache
def kernel_for(route: Route, features: Features, states_only: bool = False, saves_checkpoints: bool = False) -> Kernel:
    source = Path(__file__).with_name(f"{route.name}.cu")
    if route.name == "step":
        step = {"LANES": route.lanes, "OWN": route.blocks, "MODAL": features.modal, "MASKS_INPUT": features.masks_input}
        return Kernel(
            source,
            route.warps * WARP,
            name=kernel_name("hyena", "modal" if features.modal else "fir", "step"),
            THREADS=route.warps * WARP,
            **step,
            PDL=1,
        )
    parameters: dict[str, int | str] = {
        "ELEMENT": features.element,
        "MODAL": features.modal,
        "GATED": features.gated,
        "VALUED": features.valued,
        "BLOCKS": route.blocks,
        "WARPS": route.warps,
        "WARP_CHANNELS": route.warp_channels,
        "STAGES": route.stages,
        "BLOCKS_PER_SM": route.blocks_per_sm,
        "VARLEN": route.varlen,
        "STATES_ONLY": states_only,
        "SAVES_CHECKPOINTS": saves_checkpoints,
    }
    if route.name == "time_contiguous":
        parameters.update(BURST=route.burst, BATCH=route.batch)
    else:
        parameters.update(arguments.stream_parameters(features), MASKED=features.masked)
    return Kernel(
        source,
        route.warps * WARP,
        routes.shared_bytes(route, features),
        name=kernel_name(
            arguments.operation_name(features),
            "forward",
            route.name,
            features.element,
            varlen=route.varlen,
            states_only=states_only,
            checkpoints=saves_checkpoints,
        ),
        **parameters,
    )


def route_of(call: Any) -> Route | None:
    """Return the route of a call, or None if no single kernel takes it."""
    if call[0].numel() == 0:
        return None
    if calls.extents(call)[1] == 1 and call.cu_seqlens is None:
        return routes.choose_step(call.weights.shape[1])
    if _is_stateless(call) and call.cu_seqlens is not None:
        return _varlen_route(call) or tiled_route(call)
    route = tiled_route(call)
    if route is None or not _is_stateless(call):
        return route
    return routes.batched(route, devices.gpu(call[0].device), arguments.shape_of(call))


def route_of_convolution(call: calls.FftCall) -> Route | None:
    """Return the route of an `fft_conv` whose filter is short enough to need no transform. A step has no such route."""
    return route_of(calls.as_filter(call)) if call.u.shape[2] > 1 else None


def _is_stateless(call: Any) -> bool:
    """The backward kernel lays its tiles from each sequence's start, so its checkpoints count as states."""
    has_state = call.want_state or call.state is not None or getattr(call, "short_state", None) is not None
    return not has_state and not isinstance(call, calls.TrainingBlockCall)


def _varlen_route(call: Any) -> Route | None:
    route = tiled_route(call._replace(cu_seqlens=None))
    return route and routes.varlen(route, devices.gpu(call[0].device), arguments.features_of(call))


def _as_packed(call: Any) -> Any:
    """Return a channel-last batch as one packed row. RuntimeError means that no view has that shape."""
    batch, length = len(call[0]), calls.extents(call)[1]
    if calls.is_block(call):
        streams = {"z": call.z.view(1, batch * length, -1)}
    else:
        present = {name: x for name in ("x1", "x2", "v") if (x := getattr(call, name)) is not None}
        streams = {name: x.mT.view(1, batch * length, -1).mT for name, x in present.items()}
    return call._replace(**streams, cu_seqlens=torch.arange(0, batch * length + 1, length, device=call[0].device))


def _plan_as_packed(call: Any, route: Route) -> Implementation | None:
    """Short sequences are quicker as one packed row than with a thread block each, unless those are few."""
    shape, gpu = arguments.shape_of(call), devices.gpu(call[0].device)
    is_short = route.name == "channel_last" and shape.sequences > 1 and shape.length <= routes.SHORT_SEQUENCE
    is_plain = _is_stateless(call) and call.cu_seqlens is None and call.mask is None
    if not (is_short and is_plain) or route.grid(*shape[:2]) <= _PACKED_WAVES * gpu.sm_count:
        return None
    try:
        packed = _as_packed(call)
    except RuntimeError:
        return None
    run: Any = _varlen_route(packed) and plan(packed, ())
    y = (calls.block_results if calls.is_block(call) else calls.filter_results)(call)[0]
    layout = (y.shape, y.stride())
    return run and (lambda call: [run(_as_packed(call))[0].as_strided_(*layout)])


def tiled_route(call: Any) -> Route | None:
    gpu, features = devices.gpu(call[0].device), arguments.features_of(call)
    return routes.choose(gpu, features, arguments.takes_channel_last(call), arguments.shape_of(call))


def checkpoint_route(call: Any) -> Route | None:
    """Return the route that finds a modal filter's checkpoints alone."""
    route = tiled_route(call)
    if route is None or call.state is not None or call.cu_seqlens is not None:
        return route
    return routes.batched(route, devices.gpu(call[0].device), arguments.shape_of(call))


def scratch_for(call: Any, route: Route) -> dict[str, Tensor]:
    if call.log_poles is None or route.segments == 1:
        return {}
    sequences, channels, _, size = arguments.shape_of(call)
    return {"carries": call[0].new_empty((sequences, channels, route.segments * size), dtype=torch.float32)}


def launch(
    planner: Planner,
    call: Any,
    route: Route,
    aliases: Mapping[str, str],
    states_only: bool = False,
    saves_checkpoints: bool = False,
) -> None:
    features, shape = arguments.features_of(call), arguments.shape_of(call)
    for aggregates_only in (True, False) if features.modal and route.segments > 1 else (False,):
        kernel = kernel_for(
            replace(route, segments=1),
            features,
            states_only or aggregates_only,
            saves_checkpoints and not aggregates_only,
        )
        fields = arguments.params(planner, call, aliases, route.segments, aggregates_only)
        planner.launch(kernel, route.grid(shape.sequences, shape.channels), *fields)


def plan(call: Any, updates: tuple[str, ...]) -> Implementation | None:
    def by_alignment(call: Any, is_aligned: bool) -> Any:
        return batched_step.plan(call) if is_aligned else _plan_route(call, updates)

    if updates and batched_step.takes(call):
        return by_key(batched_step.is_aligned, by_alignment)
    return _plan_route(call, updates)


def _plan_route(call: Any, updates: tuple[str, ...]) -> Implementation | None:
    route = route_of(call)
    if route is None:
        return None
    if packed := _plan_as_packed(call, route):
        return packed
    if calls.is_block(call):
        allocated = dict(zip(("y", "new_short_state", "new_state"), calls.block_results(call), strict=False))
    else:
        allocated = dict(zip(("y", "new_state"), calls.filter_results(call), strict=False))
    if isinstance(call, calls.TrainingBlockCall):
        allocated["checkpoints"] = calls.checkpoints(call)
    for field in updates:
        del allocated[f"new_{field}"]
    planner = Planner(call, allocated, scratch_for(call, route))
    launch(
        planner, call, route, {f"new_{field}": field for field in updates}, saves_checkpoints="checkpoints" in allocated
    )
    return planner.plan()


def plan_aggregate(call: Any) -> Implementation | None:
    """Plan a modal filter's final state alone."""
    route = tiled_route(call) if call[0].numel() else None
    if route is None:
        return None
    planner = Planner(call, {"new_state": calls.aggregate(call)[0]}, scratch_for(call, route))
    launch(planner, call, route, {}, states_only=True)
    return planner.plan()
