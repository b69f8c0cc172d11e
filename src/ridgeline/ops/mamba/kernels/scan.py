"""Plan launches of scan_forward.cu, scan_backward.cu and scan_aggregate.cu."""

from __future__ import annotations

import math
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ridgeline.ops.mamba import calls, routes
from ridgeline.ops.mamba.calls import ScanCall
from ridgeline.ops.mamba.routes import MatrixKind, ScanFeatures, ScanRoute, ScanShape, Tiling
from ridgeline.runtime import device as devices
from ridgeline.runtime import reduction
from ridgeline.runtime.launch import (
    ELEMENT_NAMES,
    WARP,
    Field,
    Kernel,
    Planner,
    ceil_div,
    integers,
    kernel_name,
    next_power_of_two,
)
from ridgeline.runtime.layouts import count_sequences, is_channel_last
from ridgeline.runtime.plans import Implementation

_FEWEST_STATES = 8
_PARTIALS = ("A_partials", "D_partials", "delta_bias_partials", "B_partials", "C_partials")


@cache
def kernel_for(kind: str, tiling: Tiling, features: ScanFeatures) -> Kernel:
    """`kind` is forward, backward, aggregate or reverse_aggregate."""
    return Kernel(
        Path(__file__).with_name(f"scan_{kind.removeprefix('reverse_')}.cu"),
        tiling.warps * WARP,
        routes.shared_bytes(kind, tiling, features),
        name=kernel_name("selective_scan", kind, features.element),
        ELEMENT=features.element,
        MAX_STATES=features.max_states,
        GATED=features.gated,
        U_LAST=features.u_last,
        DELTA_LAST=features.delta_last,
        Z_LAST=features.z_last,
        Y_LAST=features.y_last,
        B_ELEMENT=features.B.element,
        B_LAYOUT=features.B.layout,
        C_ELEMENT=features.C.element,
        C_LAYOUT=features.C.layout,
        LANES_PER_CHANNEL=tiling.lanes_per_channel,
        STEPS=tiling.steps,
        WARPS=tiling.warps,
        BLOCKS_PER_SM=tiling.blocks_per_sm,
        FLUSH_LAG=tiling.flush_lag,
        STAGES=tiling.stages,
        INTERVAL_BYTES=calls.INTERVAL_BYTES,
        REVERSE=kind in ("backward", "reverse_aggregate"),
    )


def _first_group(matrix: Tensor) -> Tensor:
    return matrix[:, :1].flatten(1, 2) if matrix.dim() == 4 else matrix


def _reach(x: Tensor | None) -> int:
    return 0 if x is None else 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _groups(matrix: Tensor) -> int:
    return max(matrix.shape[1], 1) if matrix.dim() == 4 else 1


def _kind(matrix: Tensor) -> MatrixKind:
    if matrix.dim() == 2:
        return MatrixKind("f32", "CONSTANT")  # its dtype is read at run time
    layout = "STATE_CONTIGUOUS" if is_channel_last(_first_group(matrix)) else "TIME_CONTIGUOUS"
    return MatrixKind(ELEMENT_NAMES[matrix.dtype], layout)


def _features(call: ScanCall) -> ScanFeatures:
    y = getattr(call, "dy", call.u)
    return ScanFeatures(
        ELEMENT_NAMES[call.u.dtype],
        max(next_power_of_two(call.A.shape[1]), _FEWEST_STATES),
        _kind(call.B),
        _kind(call.C),
        call.z is not None,
        *(x is not None and is_channel_last(x) for x in (call.u, call.delta, call.z, y)),
    )


def _shape(call: ScanCall) -> ScanShape:
    batch, channels, length = call.u.shape
    channels_per_group = max(math.gcd(channels // _groups(call.B), channels // _groups(call.C)), 1)
    return ScanShape(
        count_sequences(call.u, call.cu_seqlens), channels, channels_per_group, length, batch, call.A.shape[1]
    )


def route_of(call: ScanCall) -> ScanRoute:
    choose = routes.choose_backward if calls.is_backward(call) else routes.choose_forward
    return choose(devices.gpu(call.u.device), _features(call), _shape(call))


class _Launcher:
    """Launches the kernels of one pass, window by window."""

    def __init__(self, call: ScanCall, route: ScanRoute) -> None:
        self.call, self.route, self.features, self.shape = call, route, _features(call), _shape(call)
        self.aggregates_only = route.name == "aggregate"
        grid = max(route.tiling.chunk, route.aggregate.chunk if route.aggregate else 1)
        self.segment_steps = max(ceil_div(self.shape.length, grid * route.segments * route.windows), 1) * grid
        self.segments = max(min(route.segments, ceil_div(self.shape.length, self.segment_steps)), 1)
        self.segments = route.segments if self.aggregates_only else self.segments
        self.window_steps = self.segment_steps * self.segments
        self.partials = self.shape.sequences * self.segments

    def floats(self, *shape: int) -> Tensor:
        return self.call.u.new_empty(shape, dtype=torch.float32)

    def planner(self, results: dict[str, Tensor], scratch: dict[str, Tensor]) -> Planner:
        if self.segments > 1:
            scratch["aggregates"] = self.floats(self.partials, self.shape.channels, self.shape.states + 1)
        return Planner(self.call, results, scratch)

    def launch(self, planner: Planner, incoming: str, outgoing: str, start: int = 0, adds: bool = False) -> None:
        call, shape, forward = self.call, self.shape, not calls.is_backward(self.call)
        streams = ("u", "delta", "z", "y" if forward else "dy", "du", "ddelta", "dz", "B", "C")
        fields: list[Field] = [
            *(planner.array(name, _first_group) for name in streams),
            integers(*(_reach(getattr(call, name, None)) for name in streams)),
            *map(planner.array, ("A", "D", "delta_bias", "state", incoming, outgoing)),
            planner.array("checkpoints", lambda flat: flat.view(calls.checkpoint_shape(call))),
            planner.array("aggregates", lambda partials: partials.flatten(0, -3)),
            *map(planner.array, (*_PARTIALS, "cu_seqlens")),
            integers(shape.sequences, shape.length, shape.channels, shape.states, shape.channels_per_group),
            *(integers(m.stride(1) if m.dim() == 4 else 0, shape.channels // _groups(m)) for m in (call.B, call.C)),
            integers(start, self.segment_steps, self.segments, call.softplus, adds, self.aggregates_only),
        ]
        passes = [] if self.aggregates_only else [("forward" if forward else "backward", self.route.tiling)]
        if self.route.aggregate and (self.segments > 1 or self.aggregates_only):
            passes.insert(0, ("aggregate" if forward else "reverse_aggregate", self.route.aggregate))
        for kind, tiling in passes:
            planner.launch(
                kernel_for(kind, tiling, self.features), self.partials * tiling.channel_tiles(shape), *fields
            )


def plan_forward(call: ScanCall) -> Implementation:
    launcher = _Launcher(call, route_of(call))
    planner = launcher.planner(calls.scan_results(call), {})
    launcher.launch(planner, "state", "final")
    return planner.plan()


def plan_aggregates(call: ScanCall) -> Implementation:
    tiling = routes.aggregate_tiling(devices.gpu(call.u.device), _features(call), _shape(call), calls.is_backward(call))
    planner = Planner(call, calls.aggregates(call))
    _Launcher(call, ScanRoute("aggregate", tiling, calls.aggregate_segments(call), 1, tiling)).launch(
        planner, "state", "final"
    )
    return planner.plan()


def plan_backward(call: ScanCall) -> Implementation:
    launcher = _Launcher(call, route_of(call))
    shape, partials, window_steps = launcher.shape, launcher.partials, launcher.window_steps
    channel_tiles, starts = launcher.route.tiling.channel_tiles(shape), range(0, max(shape.length, 1), window_steps)
    per_state = ["A", *(name for name in "BC" if getattr(call, name).dim() == 2)]
    per_step = [name for name in "BC" if name not in per_state]

    scratch = {
        f"{name}_partials": launcher.floats(partials, shape.channels, reduction.padded(shape.states))
        for name in per_state
    }
    scratch |= {
        f"{name}_partials": launcher.floats(partials, 1, reduction.padded(shape.channels))
        for name in ("D", "delta_bias")
    }
    width = reduction.padded(min(window_steps, shape.length))
    scratch |= {
        f"{name}_partials": launcher.floats(shape.batch * channel_tiles, shape.states, width) for name in per_step
    }
    # A window's segments read the gradient that enters it while one of them writes the next, so two buffers take turns.
    carries = [f"carry{i % 2}" for i in range(len(starts) - 1)]
    scratch |= {name: launcher.floats(shape.sequences, shape.channels, shape.states) for name in set(carries)}
    planner = launcher.planner(calls.gradients(call), scratch)

    def job(name: str, partials: int, *sizes: int, start: int = 0) -> reduction.Job:
        target = planner.array(
            f"d{name}", lambda whole: whole.view(*sizes[:2], -1)[..., start:] if all(sizes) else whole[:0]
        )
        return reduction.Job(planner.array(f"{name}_partials"), target, partials, *sizes)

    for start, incoming, outgoing in zip(reversed(starts), ["dfinal", *carries], [*carries, "dstate"], strict=True):
        launcher.launch(planner, incoming, outgoing, start, adds=start != starts[-1])
        jobs, columns = [], min(window_steps, shape.length - start)
        for name in per_step:
            groups = _groups(getattr(call, name))
            jobs.append(job(name, channel_tiles // groups, shape.batch * groups, shape.states, columns, start=start))
        if start == 0:
            jobs += [job(name, partials, 1, shape.channels, shape.states) for name in per_state]
            jobs += [job(name, partials, 1, 1, shape.channels) for name in ("D", "delta_bias")]
        reduction.launch(planner, jobs)
    return planner.plan()
