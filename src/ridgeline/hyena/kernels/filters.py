"""Launch rows.cu, columns.cu and step.cu."""

from __future__ import annotations

import struct
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.hyena import results, routes
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import (
    ELEMENT_NAMES,
    NO_ARRAY,
    WARP,
    Kernel,
    ceil_div,
    describe,
    describe_reversed,
    describe_transposed,
)

_FOLDER = Path(__file__).parent
_STEP_THREADS = 128
_pack_sizes = struct.Struct("10q").pack
_pack_pass = struct.Struct("2q").pack
_ONLY_PASS = _pack_pass(0, 0)
_NO_SHORT_FILTER = NO_ARRAY * 4


class Features(NamedTuple):
    """What a call needs compiled in, apart from its route."""

    element: str
    modal: bool
    gated: bool = True
    masked: bool = False
    short_taps: int = 0
    short_bias: bool = False
    triples: bool = False
    flipped: bool = False
    masks_input: bool = False


@lru_cache(maxsize=None)
def kernel_for(route: routes.Route, features: Features) -> Kernel:
    source = _FOLDER / f"{route.name}.cu"
    if route.name == "step":
        step = {"LANES": route.lanes, "MODAL": features.modal, "MASKS_INPUT": features.masks_input}
        return Kernel(source, _STEP_THREADS, THREADS=_STEP_THREADS, **step)
    parameters: dict[str, int | str] = {
        "ELEMENT": features.element,
        "MODAL": features.modal,
        "GATED": features.gated,
        "BLOCKS": route.blocks,
        "WARPS": route.warps,
        "STAGES": route.stages,
        "RESIDENT_BLOCKS": route.resident_blocks,
        "L2HINT": route.hint,
    }
    if route.name == "rows":
        parameters["BURST"] = route.burst
    else:
        parameters.update(
            WARP_CHANNELS=route.warp_channels,
            PAIRED=route.paired,
            MASKED=features.masked,
            SHORT_TAPS=features.short_taps,
            SHORT_BIAS=features.short_bias,
            TRIPLES=features.triples,
            FLIPPED=features.flipped,
            MASKS_INPUT=features.masks_input,
        )
    shared_bytes = routes.shared_bytes(route, features.element, features.modal, features.short_taps)
    return Kernel(source, route.warps * WARP, shared_bytes, **parameters)


class _Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    sizes: bytes
    carries: int  # floats that a modal filter passes between its segments


@lru_cache(maxsize=4096)
def plan_for(
    device: torch.device,
    features: tuple,
    channel_last: bool,
    packed: bool,
    sequences: int,
    channels: int,
    length: int,
    filter_shape: tuple[int, int],
    head_size: int,
    interleaved: bool,
) -> _Plan:
    """Work out all that does not depend on addresses once for each shape, to save host time."""
    needs = Features(*features)
    groups, size = filter_shape
    if length == 1 and not packed:
        route = routes.choose_step(size)
        blocks = ceil_div(sequences * channels * route.lanes, _STEP_THREADS)
    else:
        typical = ceil_div(length, sequences) if packed else length
        card = devices.card(device)
        route = routes.choose(card, needs.element, channel_last, needs.modal, size, sequences, channels, typical)
        if route.name == "rows":
            blocks = sequences * channels * route.segments
        else:
            blocks = sequences * route.segments * ceil_div(channels, route.band)
    sizes = _pack_sizes(
        *(sequences, channels, length, channels // groups, size),
        *(needs.short_taps, head_size, interleaved, needs.flipped, route.segments),
    )
    carries = sequences * channels * route.segments * size if needs.modal and route.segments > 1 else 0
    return _Plan(kernel_for(replace(route, segments=1), needs), blocks, sizes, carries)


def _launch(plan: _Plan, device: torch.device, arrays: bytes) -> None:
    if not plan.carries:
        plan.kernel.launch(device, plan.blocks, arrays + plan.sizes + _ONLY_PASS)
        return
    carries = torch.empty(plan.carries, dtype=torch.float32, device=device)
    for summarise in (True, False):
        plan.kernel.launch(device, plan.blocks, arrays + plan.sizes + _pack_pass(carries.data_ptr(), summarise))


def _carry_over(old: Tensor | None, new: Tensor) -> None:
    """With no tokens the final state is the initial one."""
    if old is None:
        new.zero_()
    else:
        new.copy_(old)


def gated_filter(
    x1: Tensor,
    x2: Tensor | None,
    v: Tensor | None,
    weights: Tensor,
    log_poles: Tensor | None,
    skip: Tensor | None,
    bias: Tensor | None,
    state: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    want_state: bool,
    reverse: bool,
    into: list[Tensor] | None = None,
) -> list[Tensor]:
    outputs = results.gated_filter(x1, weights, log_poles, cu_seqlens, want_state and not into)
    if into:
        outputs += into
    batch, channels, length = x1.shape
    if not (batch and channels and length):
        if want_state:
            _carry_over(state, outputs[1])
        return outputs

    device, packed = x1.device, cu_seqlens is not None
    features = (ELEMENT_NAMES[x1.dtype], log_poles is not None, v is not None, mask is not None)
    sequences = results.count_sequences(x1, cu_seqlens) if packed else batch
    channel_last = results.is_channel_last(x1)
    plan = plan_for(device, features, channel_last, packed, sequences, channels, length, weights.shape, channels, False)
    arrays = (
        *(describe(x2), describe(x1), describe(v), describe(outputs[0])),
        *(describe_reversed(weights) if reverse else describe(weights), describe(log_poles)),
        *(describe(skip), describe(bias), describe(state), describe(outputs[1]) if want_state else NO_ARRAY),
        *(describe(mask), describe(cu_seqlens), _NO_SHORT_FILTER),
    )
    _launch(plan, device, b"".join(arrays))
    return outputs


def block(
    z: Tensor,
    short_weight: Tensor,
    short_bias: Tensor | None,
    weights: Tensor,
    log_poles: Tensor | None,
    skip: Tensor | None,
    short_state: Tensor | None,
    state: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    want_state: bool,
    reverse: bool,
    head_size: int,
    interleaved: bool,
    flipped: bool,
    masks_input: bool,
    into: list[Tensor] | None = None,
) -> list[Tensor]:
    outputs = results.block(z, short_weight, weights, log_poles, cu_seqlens, want_state and not into)
    if into:
        outputs += into
    batch, length, channels = outputs[0].shape
    if not (batch and channels and length):
        if want_state:
            _carry_over(short_state, outputs[1])
            _carry_over(state, outputs[2])
        return outputs

    device, packed, masked = z.device, cu_seqlens is not None, mask is not None
    features = (
        *(ELEMENT_NAMES[z.dtype], log_poles is not None, True, masked, short_weight.shape[1], short_bias is not None),
        *(interleaved and head_size == channels, flipped, masked and masks_input),
    )
    sequences = results.count_sequences(z, cu_seqlens) if packed else batch
    plan = plan_for(device, features, True, packed, sequences, channels, length, weights.shape, head_size, interleaved)
    arrays = (
        *(describe_transposed(z) * 3, describe_transposed(outputs[0])),
        *(describe_reversed(weights) if reverse else describe(weights), describe(log_poles)),
        *(describe(skip), NO_ARRAY, describe(state), describe(outputs[2]) if want_state else NO_ARRAY),
        *(describe(mask), describe(cu_seqlens), describe(short_weight), describe(short_bias)),
        *(describe(short_state), describe(outputs[1]) if want_state else NO_ARRAY),
    )
    _launch(plan, device, b"".join(arrays))
    return outputs
