"""Plan launches of conv.cu, conv_starts.cu and conv_states.cu."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import torch

from ridgeline.ops.mamba import calls, conv_routes
from ridgeline.ops.mamba.calls import ConvCall
from ridgeline.ops.mamba.conv_routes import THREADS, ConvFeatures, ConvRoute, Patch
from ridgeline.runtime import device as devices
from ridgeline.runtime import reduction
from ridgeline.runtime.launch import ELEMENT_NAMES, Field, Kernel, Planner, ceil_div, divisor, integers, kernel_name
from ridgeline.runtime.layouts import count_sequences, empty_sequence, is_channel_last
from ridgeline.runtime.operands import map_arguments
from ridgeline.runtime.plans import Implementation

_FOLDER = Path(__file__).parent
STARTS = Kernel(_FOLDER / "conv_starts.cu", THREADS, name=kernel_name("causal_conv1d_starts"), THREADS=THREADS)
STATES = [
    Kernel(
        _FOLDER / "conv_states.cu",
        THREADS,
        name=kernel_name("causal_conv1d_states", backward=way),
        THREADS=THREADS,
        BACKWARD=way,
    )
    for way in (False, True)
]


@cache
def kernel_for(patch: Patch, features: ConvFeatures) -> Kernel:
    parameters: dict[str, Any] = {name.upper(): value for name, value in (vars(patch) | features._asdict()).items()}
    direction = "backward" if features.backward else "forward"
    layout = "channel_last" if features.channel_last else "time_contiguous"
    return Kernel(
        _FOLDER / "conv.cu",
        THREADS,
        name=kernel_name("causal_conv1d", direction, layout, features.element),
        THREADS=THREADS,
        **parameters,
        PDL=True,
    )


def _features(call: ConvCall) -> ConvFeatures:
    x, weight, bias = (
        ELEMENT_NAMES[t.dtype] for t in (call.x, call.weight, call.x if call.bias is None else call.bias)
    )
    backward = calls.is_backward(call)
    flags = (call.silu, is_channel_last(call.x), backward and call.cu_seqlens is not None, backward)
    odd = is_channel_last(call.x) and (call.x.shape[1] | call.x.stride(2)) % 2 == 1
    return ConvFeatures(x, weight, bias, call.weight.shape[1], *flags, odd)


def route_of(call: ConvCall) -> ConvRoute | None:
    return conv_routes.choose_conv(devices.gpu(call.x.device), _features(call), *call.x.shape)


def _launch(planner: Planner, call: Any, route: ConvRoute) -> None:
    (batch, channels, length), taps, backward = call.x.shape, call.weight.shape[1], calls.is_backward(call)
    sequences, ranges = count_sequences(call.x, call.cu_seqlens), ceil_div(length, route.range_steps)
    y, final = ("dy", "dfinal") if backward else ("y", "final")
    names = ("x", y, "weight", "bias", "state", final, "dx", "dstate", "partials", "cu_seqlens")
    sizes = (sequences, length, batch, channels, taps, call.silu, route.range_steps, route.time_lanes.bit_length() - 1)
    row_groups = ceil_div(channels, route.patch.rows)
    fields: list[Field] = [*map(planner.array, names), integers(*sizes), divisor(ranges), divisor(row_groups)]

    def launch(kernel: Kernel, threads: int) -> None:
        planner.launch(kernel, ceil_div(threads, THREADS), *fields)

    launch(kernel_for(route.patch, _features(call)), batch * ranges * row_groups * route.time_lanes)
    if call.cu_seqlens is not None and not backward:  # it has run over the boundaries, at full speed
        launch(STARTS, sequences * channels * (taps - 1))
    if (call.state is not None or call.dfinal is not None) if backward else call.want_state:
        launch(STATES[backward], sequences * channels * (taps - 1))


def plan_forward(call: ConvCall) -> Implementation | None:
    if (route := route_of(call)) is None:
        return None
    planner = Planner(call, calls.conv_results(call))
    _launch(planner, call, route)
    return planner.plan()


def _with_gradient_like_input(call: Any) -> ConvCall:
    return call._replace(dy=empty_sequence(call.x).copy_(call.dy))


def plan_backward(call: Any) -> Implementation | None:
    if (route := route_of(call)) is None:
        return None
    if is_channel_last(call.dy) != is_channel_last(call.x):  # a copy costs less than loading it across its grain
        return map_arguments(call, _with_gradient_like_input, plan_backward)

    (batch, channels, length), taps = call.x.shape, call.weight.shape[1]
    partials = batch * ceil_div(length, route.range_steps)
    scratch = {"partials": call.x.new_empty((partials, taps + 1, reduction.padded(channels)), dtype=torch.float32)}
    planner = Planner(call, calls.gradients(call), scratch)
    _launch(planner, call, route)
    weight = planner.array("partials"), planner.array("dweight", lambda whole: whole.T[None])
    bias = planner.array("partials", lambda whole: whole[:, taps:]), planner.array("dbias", lambda row: row[None, None])
    reduction.launch(
        planner, [reduction.Job(*weight, partials, 1, taps, channels), reduction.Job(*bias, partials, 1, 1, channels)]
    )
    return planner.plan()
