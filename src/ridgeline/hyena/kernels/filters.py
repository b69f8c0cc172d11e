"""Plan launches of rows.cu, columns.cu and step.cu."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from ridgeline.hyena import calls, routes
from ridgeline.hyena.calls import BlockCall, FilterCall
from ridgeline.hyena.routes import Features
from ridgeline.runtime import device as devices
from ridgeline.runtime.dispatch import Implementation
from ridgeline.runtime.launch import ELEMENT_NAMES, WARP, Kernel, Planner, ceil_div, integers
from ridgeline.runtime.layouts import count_sequences, is_channel_last

_FOLDER = Path(__file__).parent
# The arrays of params.cuh, by the names of a call's fields and results.
_ARRAYS = (
    *("x2", "x1", "v", "y", "weights", "log_poles", "skip", "bias", "state", "new_state", "mask", "cu_seqlens"),
    *("short_weight", "short_bias", "short_state", "new_short_state", "carries"),
)


@cache
def kernel_for(route: routes.Route, features: Features) -> Kernel:
    source = _FOLDER / f"{route.name}.cu"
    if route.name == "step":
        step = {"LANES": route.lanes, "OWN": route.blocks, "MODAL": features.modal, "MASKS_INPUT": features.masks_input}
        return Kernel(source, route.warps * WARP, THREADS=route.warps * WARP, **step)
    parameters: dict[str, int | str] = {
        "ELEMENT": features.element,
        "MODAL": features.modal,
        "GATED": features.gated,
        "BLOCKS": route.blocks,
        "WARPS": route.warps,
        "WARP_CHANNELS": route.warp_channels,
        "STAGES": route.stages,
        "RESIDENT_BLOCKS": route.resident_blocks,
    }
    if route.name == "rows":
        parameters["BURST"] = route.burst
    else:
        parameters.update(
            MASKED=features.masked,
            SHORT_TAPS=features.short_taps,
            SHORT_BIAS=features.short_bias,
            TRIPLES=features.triples,
            FLIPPED=features.flipped,
            MASKS_INPUT=features.masks_input,
        )
    shared_bytes = routes.shared_bytes(route, features)
    return Kernel(source, route.warps * WARP, shared_bytes, **parameters)


def _features(call: FilterCall | BlockCall) -> Features:
    common = Features(ELEMENT_NAMES[call[0].dtype], call.log_poles is not None, masked=call.mask is not None)
    if isinstance(call, FilterCall):
        return common._replace(gated=call.v is not None)
    return common._replace(
        short_taps=call.short_weight.shape[1],
        short_bias=call.short_bias is not None,
        triples=call.interleaved and 3 * call.head_size == call.z.shape[-1],
        flipped=call.flipped,
        masks_input=common.masked and call.masks_input,
    )


def _shape(call: FilterCall | BlockCall) -> tuple[int, int]:
    """Return the channels and the length."""
    x = call[0]
    if isinstance(call, FilterCall):
        return x.shape[1], x.shape[2] if x.dim() == 3 else 1
    return x.shape[-1] // 3, x.shape[1] if x.dim() == 3 else 1


def route_of(call: FilterCall | BlockCall) -> routes.Route | None:
    """Return the route of a call, or None if no single kernel takes it."""
    x, size, features = call[0], call.weights.shape[1], _features(call)
    channels, length = _shape(call)
    if x.numel() == 0:
        return None
    if length == 1 and call.cu_seqlens is None:
        return routes.choose_step(size)
    sequences = count_sequences(call[0], call.cu_seqlens)
    shape = routes.Shape(sequences, channels, ceil_div(x.shape[0] * length, sequences), size)
    channel_last = isinstance(call, BlockCall) or is_channel_last(x)
    return routes.choose(devices.card(x.device), features, channel_last, shape)


def plan(call: FilterCall | BlockCall, updates: tuple[str, ...]) -> Implementation | None:
    route = route_of(call)
    if route is None:
        return None
    features, sequences, (channels, length) = _features(call), count_sequences(call[0], call.cu_seqlens), _shape(call)
    groups, size = call.weights.shape
    if isinstance(call, BlockCall):
        allocated = dict(zip(("y", "new_short_state", "new_state"), calls.block_results(call), strict=False))
        layout = (call.head_size, call.interleaved, call.flipped)
        aliases = dict.fromkeys(("x2", "x1", "v"), "z")
    else:
        allocated = dict(zip(("y", "new_state"), calls.filter_results(call), strict=False))
        layout, aliases = (channels, False, False), {}
    for field in updates:
        aliases[f"new_{field}"] = field
        del allocated[f"new_{field}"]
    scratch, passes = {}, [False]
    if features.modal and route.segments > 1:
        scratch["carries"] = call[0].new_empty((sequences, channels, route.segments * size), dtype=torch.float32)
        passes = [True, False]

    planner, arrays = Planner(call, allocated, scratch), []
    for name in (aliases.get(name, name) for name in _ARRAYS):
        view = (lambda t: t.movedim(-1, 1)) if isinstance(call, BlockCall) and name in ("z", "y") else None
        arrays.append(planner.array(name, view, reverse=name == "weights" and call.reverse))

    sizes = (sequences, channels, length, channels // groups, size, features.short_taps, *layout, route.segments)
    kernel = kernel_for(replace(route, segments=1), features)
    for summarise in passes:
        planner.launch(kernel, route.grid(sequences, channels), *arrays, integers(*sizes, summarise))
    return planner.plan()
