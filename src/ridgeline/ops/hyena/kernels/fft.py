"""Plan launches of fft_core.cu, and for long windows those of fft_edge.cu and fft_middle.cu round it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.ops.hyena import calls, fft_routes
from ridgeline.ops.hyena.fft_routes import MIDDLE_RADIX, THREAD_POINTS, FftRoute, needs_more_registers
from ridgeline.runtime import device as devices
from ridgeline.runtime import reduction
from ridgeline.runtime.device import Gpu
from ridgeline.runtime.launch import (
    ELEMENT_NAMES,
    WARP,
    Field,
    Kernel,
    Planner,
    ceil_div,
    divisor,
    integers,
    kernel_name,
)
from ridgeline.runtime.layouts import is_channel_last
from ridgeline.runtime.plans import Implementation

_FOLDER = Path(__file__).parent
_THREADS = 256
_TILE_CHANNELS = 32  # as in fft_edge.cu
_CORE_FIELDS = ("filter", "u", "y", "g", "du", "own_u", "dh")
_RESULTS = ("y", "du", "dh")

MIDDLE = [
    Kernel(
        _FOLDER / "fft_middle.cu",
        _THREADS,
        name=kernel_name("fft_conv_middle", inverse=way),
        THREADS=_THREADS,
        RADIX=MIDDLE_RADIX,
        INVERSE=way,
        PDL=True,
    )
    for way in (False, True)
]


@cache
def core_kernel(gpu: Gpu, points: int, backward: bool, elements: tuple[str, str] | None) -> Kernel:
    """With the `elements` of the sequences and of the filter, it is the fused kernel."""
    threads, (element, filter_element) = points // THREAD_POINTS, elements or ("f32", "f32")
    return Kernel(
        _FOLDER / "fft_core.cu",
        threads,
        fft_routes.shared_bytes(points, backward),
        name=kernel_name("fft_conv_core", str(points), element, fused=elements is not None, backward=backward),
        THREADS=threads,
        BLOCKS_PER_SM=fft_routes.THREADS_PER_SM // threads // (2 if backward and needs_more_registers(gpu) else 1),
        BACKWARD=backward,
        FUSED=elements is not None,
        ELEMENT=element,
        FILTER_ELEMENT=filter_element,
        PDL=True,
    )


@cache
def edge_kernel(
    gpu: Gpu, radix: int, element: str, channel_last: bool, inverse: bool, points: int, half: bool
) -> Kernel:
    is_light = half and points and not channel_last and not needs_more_registers(gpu)
    return Kernel(
        _FOLDER / "fft_edge.cu",
        _THREADS,
        name=kernel_name("fft_conv_edge", f"radix{radix}", element, channel_last=channel_last, inverse=inverse),
        THREADS=_THREADS,
        BLOCKS_PER_SM=(1 if radix > MIDDLE_RADIX else 2) * (2 if is_light else 1),
        POINTS=points,
        HALF=half,
        RADIX=radix,
        ELEMENT=element,
        CHANNEL_LAST=channel_last,
        INVERSE=inverse,
        PDL=True,
    )


class _Signal(NamedTuple):
    """A `Signal` of windows.cuh, by its operands' names."""

    values: str = ""
    factor: str = ""
    length: int = 0
    lead: int = 0
    first: int = 0
    end: int = 0
    plane: str = ""  # that holds its segments


def route_of(call: Any) -> FftRoute:
    return fft_routes.choose(devices.gpu(call.u.device), _shape_of(call))


def _shape_of(call: Any) -> fft_routes.Shape:
    dy, (groups, taps) = getattr(call, "dy", None), call.h.shape
    tensors = (call.u, call.gate, call.h, dy, getattr(call, "v", None))
    dense = all(x is None or x.shape[-1] == 1 or x.stride(-1) == 1 for x in tensors)
    sizes = (*call.u.shape, groups, min(taps, call.u.shape[2]), call.u.element_size())
    return fft_routes.Shape._make((*sizes, dense, dy is not None))


def _signals(call: Any, route: FftRoute, shape: fft_routes.Shape) -> dict[str, _Signal]:
    """Return the fields of fft_core.cu that the call has."""
    h = _Signal("h", "", shape.taps, 0, 0, shape.taps, "h_plane")
    u = _Signal("u", "v", shape.length, route.overlap, 0, route.size, "u_plane")
    y = u._replace(values="y", factor="gate", first=route.overlap)
    if not shape.backward:
        return {"filter": h, "u": u, "y": y}
    g = _Signal("dy", "gate", shape.length, 0, 0, route.size, "g_plane")
    own = g._replace(factor="", end=route.hop)
    found = {"filter": h, "g": g, "du": own._replace(values="du"), "own_u": own._replace(values="u", plane="u_plane")}
    found["dh"] = h._replace(values="dh_partials" if route.radix == 1 and route.parts > 1 else "dh", plane="dh_plane")
    if call.gate is not None:
        found["y"] = y._replace(values="dgate", factor="dy")
        if route.hop < shape.length:
            found |= {"u": u._replace(plane="y_plane"), "y": found["y"]._replace(plane="y_plane")}
    return found


def _scratch(call: Any, route: FftRoute, shape: fft_routes.Shape, signals: dict[str, _Signal]) -> dict[str, Tensor]:
    shapes: dict[str, tuple[int, ...]] = {}
    if route.radix > 1:
        rows = {"h_plane": 1, "dh_plane": route.parts}
        for signal in signals.values():
            shapes[signal.plane] = (
                route.groups * rows.get(signal.plane, route.channels_per_group * route.windows),
                route.size,
            )
    elif shape.backward and route.parts > 1:
        shapes["dh_partials"] = (shape.groups * route.parts, reduction.padded(shape.taps))
    if shape.backward and call.skip is not None:
        windows = shape.batch * ceil_div(shape.length, route.hop)
        shapes["dskip_partials"] = (
            windows * route.size // (2 * THREAD_POINTS * WARP),
            1,
            reduction.padded(shape.channels),
        )
    return {name: call.u.new_empty(sizes, dtype=torch.float32) for name, sizes in shapes.items()}


def _runs(first: int, count: int, step: int) -> Iterator[range]:
    return (range(start, min(start + step, first + count)) for start in range(first, first + count, step))


def _as_sequence(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor[None]


class _Launches:
    def __init__(self, call: Any, results: dict[str, Tensor]) -> None:
        self.gpu, self.route, self.shape = devices.gpu(call.u.device), route_of(call), _shape_of(call)
        self.signals = _signals(call, self.route, self.shape)
        self.scratch = _scratch(call, self.route, self.shape, self.signals)
        self.planner, self.tensors = Planner(call, results, self.scratch), call._asdict() | results
        self.sequence_windows = ceil_div(self.shape.length, self.route.hop)

    def _signal(self, signal: _Signal) -> list[Field]:
        return [*(self.planner.array(name, _as_sequence) for name in signal[:2]), integers(*signal[2:6])]

    def _chunk(self, windows: range, channels: range) -> bytes:
        bounds = (windows.start, len(windows), channels.start, len(channels))
        return integers(*bounds, self.route.hop) + divisor(self.sequence_windows)

    def _level(self, passes: int) -> bytes:
        segments, in_thirds = self.route.radix * MIDDLE_RADIX**passes, self.route.radix % 3 == 0
        return integers(in_thirds, (segments // (3 if in_thirds else 1)).bit_length() - 1)

    def _middle(self, plane: Field, rows: int, inverse: bool) -> None:
        route, passes = self.route, range(self.route.middle_passes)
        for done in reversed(passes) if inverse else passes:
            points = route.points * MIDDLE_RADIX ** (route.middle_passes - done - 1)
            blocks = rows * route.size // (2 * MIDDLE_RADIX * _THREADS)
            self.planner.launch(MIDDLE[inverse], blocks, plane, self._level(done), integers(points))

    def edge(self, field: str, windows: range, channels: range) -> None:
        """Move a signal into its plane, or a result out of it."""
        if self.route.radix == 1 or field not in self.signals:
            return
        route, signal, inverse = self.route, self.signals[field], field in _RESULTS
        tensor, plane = _as_sequence(self.tensors[signal.values]), self.planner.array(signal.plane)
        tile_channels, parts = _TILE_CHANNELS if is_channel_last(tensor) else 1, route.parts if field == "dh" else 1
        points = route.size // (2 * route.radix)
        channel_tiles, runs = ceil_div(len(channels), tile_channels), points * tile_channels // _THREADS
        # The kernel that is compiled for contiguous time reads the factor so too.
        is_dense = all(x is None or x.stride(-1) == 1 for x in (tensor, self.tensors.get(signal.factor)))
        is_usual = points == fft_routes.CORE_POINTS[-1] and (tile_channels > 1 or is_dense)
        is_half = min(signal.end, signal.lead + signal.length) <= route.size // 2
        if inverse:
            self._middle(plane, len(windows) * len(channels) * parts, inverse)
        self.planner.launch(
            edge_kernel(
                self.gpu,
                route.radix,
                ELEMENT_NAMES[tensor.dtype],
                tile_channels > 1,
                inverse,
                points if is_usual else 0,
                is_half,
            ),
            len(windows) * channel_tiles * runs,
            *(*self._signal(signal), plane, self._chunk(windows, channels)),
            integers(points, parts) + divisor(channel_tiles) + divisor(runs),
        )
        if not inverse:
            self._middle(plane, len(windows) * len(channels), inverse)

    def core(self, groups: range, windows: range, channels: range, continues: bool) -> None:
        route, channels_per_group = self.route, len(channels) // len(groups)
        signals = [self.signals.get(field, _Signal()) for field in _CORE_FIELDS]
        if route.radix == 1:
            elements = (ELEMENT_NAMES[self.tensors["u"].dtype], ELEMENT_NAMES[self.tensors["h"].dtype])
            fields = [field for signal in signals for field in self._signal(signal)]
        else:
            elements, blank = None, self._signal(_Signal())[1:]
            fields = [field for signal in signals for field in (self.planner.array(signal.plane), *blank)]
        self.planner.launch(
            core_kernel(self.gpu, route.points, self.shape.backward, elements),
            ceil_div(len(groups) * route.parts, route.jobs) * route.segments,
            *(*fields, self.planner.array("skip"), self.planner.array("dskip_partials")),
            self._chunk(windows, channels)
            + self._level(route.middle_passes)
            + divisor(channels_per_group)
            + divisor(route.parts),
            integers(groups.start, ceil_div(channels_per_group * len(windows), route.parts), continues),
            integers(len(groups) * route.parts, route.jobs),
        )

    def sweep(self, groups: range) -> None:
        route, channels_per_group = self.route, self.shape.channels // self.shape.groups
        self.edge("filter", range(1), groups)
        chunks = [
            (windows, channels)
            for channels in _runs(
                groups.start * channels_per_group,
                len(groups) * channels_per_group,
                len(groups) * route.channels_per_group,
            )
            for windows in _runs(0, self.shape.batch * self.sequence_windows, route.windows)
        ]
        for i, chunk in enumerate(chunks):
            for field in ("u", "own_u", "g"):
                self.edge(field, *chunk)
            self.core(groups, *chunk, continues=i > 0)
            for field in ("y", "du"):
                self.edge(field, *chunk)
        self.edge("dh", range(1), groups)

    def reduce_partials(self) -> None:
        array, shape, jobs = self.planner.array, self.shape, []
        if "dh_partials" in self.scratch:
            ends = (array(name, lambda rows: rows[:, None]) for name in ("dh_partials", "dh"))
            jobs.append(reduction.Job._make((*ends, self.route.parts, shape.groups, 1, shape.taps)))
        if "dskip_partials" in self.scratch:
            target, parts = array("dskip", lambda row: row[None, None]), len(self.scratch["dskip_partials"])
            jobs.append(reduction.Job(array("dskip_partials"), target, parts, 1, 1, shape.channels))
        reduction.launch(self.planner, jobs)


def plan(call: Any) -> Implementation:
    """Plan an `FftCall`, its gradients, or a `ValuedFftCall`."""
    is_backward = isinstance(call, calls.FftBackwardCall)

    def allocate(call: Any) -> dict[str, Tensor]:
        return calls.gradients(call) if is_backward else {"y": calls.fft_results(call)[0]}

    if call.u.numel() == 0:
        return lambda call: [result.zero_() for result in allocate(call).values()]
    launches = _Launches(call, allocate(call))
    for groups in _runs(0, launches.shape.groups, launches.route.groups):
        launches.sweep(groups)
    launches.reduce_partials()
    run, length = launches.planner.plan(), call.u.shape[2]
    if not is_backward or call.h.shape[1] <= length:
        return run

    def with_unused_taps(call: Any) -> list[Tensor]:
        gradients = run(call)
        gradients[1][:, length:] = 0
        return gradients

    return with_unused_taps
