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
from ridgeline.runtime.launch import ELEMENT_NAMES, WARP, Kernel, Plan, ceil_div, describe, integers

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
    sequences = calls.count_sequences(call)
    shape = routes.Shape(sequences, channels, ceil_div(x.shape[0] * length, sequences), size)
    channel_last = isinstance(call, BlockCall) or calls.is_channel_last(x)
    return routes.choose(devices.card(x.device), features, channel_last, shape)


def plan(call: FilterCall | BlockCall, updates: tuple[str, ...]) -> Implementation | None:
    route = route_of(call)
    if route is None:
        return None
    features, sequences, (channels, length) = _features(call), calls.count_sequences(call), _shape(call)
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
    results = len(allocated)
    passes = [False]
    if features.modal and route.segments > 1:
        allocated["carries"] = call[0].new_empty((sequences, channels, route.segments * size), dtype=torch.float32)
        passes = [True, False]

    operands = {**call._asdict(), **allocated}
    arrays = []
    for name in (aliases.get(name, name) for name in _ARRAYS):
        example = operands.get(name)
        if example is not None and isinstance(call, BlockCall) and name in ("z", "y"):
            example = example.movedim(-1, 1)
        index = None if example is None else list(operands).index(name)
        arrays.append((index, describe(example, reverse=name == "weights" and call.reverse)))

    sizes = (sequences, channels, length, channels // groups, size, features.short_taps, *layout, route.segments)
    tails = [integers(*sizes, summarise) for summarise in passes]
    kernel = kernel_for(replace(route, segments=1), features)
    return Plan(kernel, route.grid(sequences, channels), call, list(allocated.values()), results, arrays, tails)
