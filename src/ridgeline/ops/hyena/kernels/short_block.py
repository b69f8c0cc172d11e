"""Plan launches of short_block_backward.cu."""

from __future__ import annotations

from functools import cache, partial
from pathlib import Path
from typing import Any

from ridgeline.ops.hyena import backward_routes, calls
from ridgeline.ops.hyena.backward_routes import SHORT_BLOCK_CHANNELS, SHORT_BLOCK_STAGE_BYTES, BackwardRoute
from ridgeline.ops.hyena.kernels import arguments
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import ELEMENT_NAMES, VECTOR_BYTES, WARP, Kernel, Planner, integers, kernel_name
from ridgeline.runtime.layouts import count_sequences
from ridgeline.runtime.operands import Requirement

REQUIREMENTS = dict.fromkeys(("z", "dy"), Requirement(VECTOR_BYTES, lambda rows: rows))
_WEIGHTS = ("short_weight", "weights", "skip")


@cache
def kernel_for(element: str, flipped: bool, stages: int, blocks_per_sm: int) -> Kernel:
    return Kernel(
        Path(__file__).with_name("short_block_backward.cu"),
        WARP,
        stages * SHORT_BLOCK_STAGE_BYTES,
        name=kernel_name("hyena_block_fir_backward", "short_block", element),
        ELEMENT=element,
        FLIPPED=flipped,
        STAGES=stages,
        BLOCKS_PER_SM=blocks_per_sm,
    )


def route_of(call: Any, shape: backward_routes.Shape) -> BackwardRoute | None:
    """The kernel takes a block without states, in rows of whole vectors."""
    if not calls.is_block(call) or call.z.stride(-1) != 1:
        return None
    if any(getattr(call, name, None) is not None for name in ("state", "short_state", "dfinal", "dshort_final")):
        return None
    if any(stride * call.z.element_size() % VECTOR_BYTES for stride in call.z.stride()[:-1]):
        return None
    return backward_routes.choose_short_block(devices.gpu(call.z.device), arguments.features_of(call), shape)


def launch(planner: Planner, call: Any, route: BackwardRoute) -> None:
    (channels, length), (groups, taps) = calls.extents(call), call.weights.shape
    names = ("z", "dy", "dz", *_WEIGHTS, *(f"{name}_partials" for name in _WEIGHTS), "cu_seqlens")
    planner.launch(
        kernel_for(ELEMENT_NAMES[call.z.dtype], call.flipped, route.stages, route.blocks_per_sm),
        route.ctas * channels // SHORT_BLOCK_CHANNELS,
        *map(partial(arguments.array, planner, call), names),
        integers(count_sequences(call.z, call.cu_seqlens), length),
        integers(channels, channels // groups, taps, route.ctas, route.ctas // len(call.z), route.steps),
    )
