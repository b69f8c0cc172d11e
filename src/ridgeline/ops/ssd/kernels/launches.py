"""Plan the launches of the family's kernels."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.ssd import calls, routes
from ridgeline.ops.ssd.routes import BOX_BYTES, CHUNK, STEPS_BYTES, Route, Shape
from ridgeline.runtime import autograd
from ridgeline.runtime import device as devices
from ridgeline.runtime.device import Gpu
from ridgeline.runtime.launch import (
    ELEMENT_NAMES,
    VECTOR_BYTES,
    WARP,
    Field,
    Kernel,
    Planner,
    ceil_div,
    divisor,
    integers,
    kernel_name,
)
from ridgeline.runtime.layouts import count_sequences
from ridgeline.runtime.operands import Requirement, ensure_layout, map_arguments
from ridgeline.runtime.plans import Implementation
from ridgeline.runtime.torch_private import unsafe_view

_HERE = Path(__file__).parent
_WARPGROUP, _SMALL_WARPS = 4 * WARP, 8
_PREPARED_HEADS, _STEP_CHANNELS, _STEP_SUMS = 16, 4, 5 * CHUNK + 8  # as in the sources


def _as_matrix(tensor: Tensor) -> Tensor:
    """See `Matrix` in boxes.cuh."""
    return tensor.view(tensor.shape[0] * tensor.shape[1], tensor.shape[2] * tensor.shape[3])


_ROWS = Requirement(VECTOR_BYTES, _as_matrix, apart=True)


def _kernel(
    source: str, threads: int, shared_bytes: int, name: str, element: str, wgmma: bool = False, **macros: int
) -> Kernel:
    macros = {"USES_WGMMA": wgmma, "ARCHITECTURE_SPECIFIC": wgmma, "PDL": 1, "SAVES_REGISTERS": False} | macros
    return Kernel(_HERE / f"{source}.cu", threads, shared_bytes, name=name, INPUT=element, **macros)


@cache
def prepare_kernel(element: str, states: int, transpose_too: bool) -> Kernel:
    name, shared_bytes = kernel_name("ssd_prepare", element), 2 * states // CHUNK * BOX_BYTES
    return _kernel("prepare", _WARPGROUP, shared_bytes, name, element, STATES=states, TRANSPOSE_TOO=transpose_too)


@cache
def scan_kernel(gpu: Gpu, element: str, states: int, wgmma: bool, reverse: bool, outputs: bool, saves: bool) -> Kernel:
    route = Route(states, wgmma, 1, 0, 0, 0)
    stages = route.scan_stages(gpu, outputs)
    blocks = 3 if wgmma and not outputs and states <= 128 else 2
    name = kernel_name("ssd_scan", element, reverse=reverse, states=not outputs, saving=saves)
    macros = {"STATES": states, "REVERSE": reverse, "OUTPUTS": outputs, "SAVES": saves, "STAGES": stages}
    macros["SAVES_REGISTERS"] = not wgmma or states > 128
    return _kernel(
        "scan", _WARPGROUP, route.scan_bytes(outputs, stages), name, element, wgmma, **macros, BLOCKS_PER_SM=blocks
    )


@cache
def gradients_kernel(element: str, wgmma: bool, width: int, stages: int) -> Kernel:
    shared_bytes, name = Route(width, wgmma, 1, width, stages, 0).gradients_bytes, kernel_name("ssd_gradients", element)
    macros = {"WIDTH": width, "STAGES": stages, "SAVES_REGISTERS": True}
    return _kernel("gradients", 2 * _WARPGROUP, shared_bytes, name, element, wgmma, **macros)


@cache
def small_kernel(source: str) -> Kernel:
    """These look at dtypes at run time."""
    return _kernel(source, _SMALL_WARPS * WARP, 0, kernel_name("ssd", source), "bf16", WARPS=_SMALL_WARPS)


def shape_of(call: Any) -> Shape:
    (batch, length, heads, channels), sequences = call.x.shape, count_sequences(call.x, call.cu_seqlens)
    chunks = batch * ceil_div(length, CHUNK) if call.cu_seqlens is None or length == 0 else length // CHUNK + sequences
    return Shape(sequences, chunks, heads, channels, *call.B.shape[2:])


def route_of(call: Any) -> Route | None:
    is_alike = call.B.dtype == call.C.dtype == call.x.dtype
    return routes.choose(devices.gpu(call.x.device), shape_of(call), call.x.element_size()) if is_alike else None


def _rows(planner: Planner, name: str) -> Field:
    """An `Array` has three axes, so it is that of each row's first value."""
    return planner.array(name, lambda tensor: tensor[..., 0])


def _step_sizes(planner: Planner, call: Any, dt: Callable[[Tensor], Tensor] | None = None) -> list[Field]:
    return [
        planner.array("dt", dt),
        planner.array("dt_bias"),
        struct.pack("q2d", call.softplus, call.dt_min, call.dt_max),
    ]


def _skips(planner: Planner, call: Any) -> Field:
    return planner.array("D", lambda D: (D if D.dim() > 1 else D[:, None]).expand(call.x.shape[-2:]))


class _Passes:
    """A planner that has begun with the chunks' tables."""

    def __init__(
        self, call: Any, route: Route, results: dict[str, Tensor], scratch: dict[str, Tensor], sides: int
    ) -> None:
        self.call, self.route, self.element = call, route, ELEMENT_NAMES[call.x.dtype]
        self.shape = shape = shape_of(call)
        floats = partial(call.x.new_empty, dtype=torch.float32)
        scratch = scratch | {
            "scores": call.x.new_empty((shape.chunks, shape.groups, sides, CHUNK * CHUNK)),
            "steps": floats((shape.chunks, shape.heads, STEPS_BYTES // torch.float32.itemsize)),
        }
        if route.segments > 1:
            rows = shape.sequences * shape.heads * shape.slices
            scratch["aggregates"] = floats((rows, route.segments, CHUNK * route.states + WARP))
        self.planner = planner = Planner(call, results, scratch)
        self.chunks = planner.array("cu_seqlens"), integers(shape.sequences, call.x.shape[1])
        self.tables = _rows(planner, "scores"), planner.array("steps")
        jobs = shape.groups + ceil_div(shape.heads, _PREPARED_HEADS)
        planner.launch(
            prepare_kernel(self.element, route.states, sides > 1),
            shape.chunks * jobs,
            *(*self.chunks, *_step_sizes(planner, call), planner.array("A")),
            *(planner.array(name, _as_matrix) for name in "BC"),
            *self.tables,
            integers(shape.heads, shape.groups, shape.states) + divisor(jobs),
        )

    def matrices(self, *names: str) -> list[Field]:
        if self.route.uses_wgmma:
            return [self.planner.tensor_map(name, CHUNK, _as_matrix) for name in names]
        return [self.planner.array(name, _as_matrix) for name in names]

    def scan(
        self, rows: tuple[str, str, str, str], states: tuple[str, str], saved: str = "", reverse: bool = False
    ) -> None:
        """`rows` name what stand for x, B, C and y, and `states` the initial and the final state. Any may be absent."""
        planner, shape, route = self.planner, self.shape, self.route
        fields = self.matrices(rows[0], rows[1], rows[2] or rows[1], rows[3] or rows[0])
        fields += [*self.chunks, _rows(planner, rows[3]), *self.tables, _skips(planner, self.call)]
        fields += [planner.array(name, lambda state: state.flatten(0, 1)) for name in states]
        fields += [_rows(planner, saved), planner.array("aggregates"), integers(shape.channels, shape.states)]
        fields += map(divisor, (shape.slices, shape.heads, route.segments, shape.heads // shape.groups))
        kernel = partial(
            scan_kernel, devices.gpu(self.call.x.device), self.element, route.states, route.uses_wgmma, reverse
        )
        ctas = shape.sequences * route.segments * shape.heads * shape.slices
        if route.segments > 1:
            planner.launch(kernel(False, False), ctas, *fields, integers(True))
        planner.launch(kernel(bool(rows[3]), bool(saved)), ctas, *fields, integers(False))


def _plan_forward(route: Route, call: calls.SsdCall) -> Implementation:
    passes = _Passes(call, route, calls.results(call), {}, sides=1)
    passes.scan(("x", "B", "C", "y"), ("state", "final"))
    return passes.planner.plan()


def _plan_aggregate(route: Route, call: Any) -> Implementation:
    passes, reverse = _Passes(call, route, calls.aggregate(call), {}, sides=1), call.dy is not None
    passes.scan(("dy", "C", "", "") if reverse else ("x", "B", "", ""), ("", "final"), reverse=reverse)
    return passes.planner.plan()


def _plan_backward(route: Route, call: Any) -> Implementation:
    shape, floats = shape_of(call), partial(call.x.new_empty, dtype=torch.float32)
    members, parts = shape.heads // shape.groups * shape.slices, ceil_div(shape.states, route.width)
    shares = ceil_div(members, route.share)
    results = {"dx": call.x.new_empty(call.x.shape), "ddt": call.dt.new_empty(call.dt.shape)}
    results |= {name: (floats if shares > 1 else call.B.new_empty)((shares, *call.B.shape)) for name in ("dB", "dC")}
    results["partials"] = floats((3, shape.heads, shape.chunks))
    results |= {} if call.state is None else {"dstate": floats(call.state.shape)}
    saved = (shape.chunks, shape.heads, shape.slices, CHUNK * route.states)
    scratch = {name: call.x.new_empty(saved) for name in ("states", "dstates")}
    scratch["sums"] = floats((shape.chunks, shape.heads * shape.slices, parts, _STEP_SUMS))

    passes = _Passes(call, route, results, scratch, sides=2)
    planner = passes.planner
    passes.scan(("x", "B", "", ""), ("state", ""), "states")
    passes.scan(("dy", "C", "B", "dx"), ("dfinal", "dstate"), "dstates", reverse=True)
    planner.launch(
        gradients_kernel(passes.element, route.uses_wgmma, route.width, route.stages),
        shape.chunks * shape.groups * shares * parts,
        *passes.matrices("dy", "x", "C", "B"),
        *passes.chunks,
        *(_rows(planner, name) for name in ("states", "dstates")),
        *passes.tables,
        *(planner.array(name, lambda partials: partials.flatten(1, 2)[..., 0]) for name in ("dC", "dB")),
        _rows(planner, "sums"),
        integers(shape.channels, shape.states, members, route.share),
        *map(divisor, (parts, shares, shape.groups, shape.slices)),
    )
    planner.launch(
        small_kernel("finish"),
        ceil_div(shape.chunks * shape.heads, _SMALL_WARPS),
        *(*passes.chunks, *_step_sizes(planner, call), planner.array("A"), planner.array("steps")),
        planner.array("sums", lambda sums: sums.view(shape.chunks, shape.heads, -1, _STEP_SUMS)[..., 0]),
        *map(planner.array, ("ddt", "partials")),
        integers(shape.slices * parts, shape.chunks * shape.heads) + divisor(shape.heads),
    )
    return planner.plan()


def _gradients(launch: Implementation, call: Any) -> list[Tensor]:
    """Add the kernels' partial sums."""
    dx, ddt, dB, dC, partials, *dstate = launch(call)
    found = dict(zip(("A", "dt_bias", "D"), partials.sum(2), strict=True))
    found |= {"x": dx, "dt": ddt, "state": dstate[0] if dstate else None}
    found |= {
        name: unsafe_view(each, call.B.shape) if len(each) == 1 else each.sum(0)
        for name, each in (("B", dB), ("C", dC))
    }
    if call.D is not None and call.D.dim() > 1:
        found["D"] = torch.einsum("blhp,blhp->hp", call.dy.float(), call.x.float()).contiguous()
    named = ((call._fields[i], call[i]) for i in autograd.inputs(call))
    return [found[name].to(like.dtype, copy=name in ("A", "dt_bias", "D")) for name, like in named]


def _with_layouts(call: Any, plan: Callable[[Any], Implementation]) -> Implementation:
    states = [name for name in ("state", "dfinal") if getattr(call, name, None) is not None]
    requirements = {name: _ROWS for name in ("x", "B", "C", "dy", "destination") if hasattr(call, name)}
    requirements |= dict.fromkeys(states, Requirement(torch.float32.itemsize))
    planned = partial(ensure_layout, requirements=requirements, plan=plan)
    if call.state is None or call.state.dtype == torch.float32:
        return planned(call)
    return map_arguments(call, lambda call: call._replace(state=call.state.float()), planned)


def plan_forward(call: calls.SsdCall) -> Implementation | None:
    return None if (route := route_of(call)) is None else _with_layouts(call, partial(_plan_forward, route))


def plan_aggregate(call: Any) -> Implementation | None:
    return None if (route := route_of(call)) is None else _with_layouts(call, partial(_plan_aggregate, route))


def plan_backward(call: Any) -> Implementation | None:
    if (route := route_of(call)) is None:
        return None
    return partial(_gradients, _with_layouts(call, partial(_plan_backward, route)))


def plan_step(call: calls.StepCall, updates: tuple[str, ...]) -> Implementation:
    """Without `updates` it works on a copy of the state, and returns that too."""
    if not updates:
        copied = lambda call: call._replace(state=call.state.clone(memory_format=torch.contiguous_format))  # noqa: E731
        run = plan_step(copied(call), ("state",))
        return lambda call: [*run(own := copied(call)), own.state]
    (batch, heads, channels), (groups, states) = call.x.shape, call.B.shape[1:]
    planner, slices = Planner(call, {"y": calls.step_results(call)["y"]}), ceil_div(channels, _STEP_CHANNELS)
    planner.launch(
        small_kernel("step"),
        ceil_div(batch * heads * slices, _SMALL_WARPS),
        *_step_sizes(planner, call, lambda dt: dt[:, None]),
        *map(planner.array, ("x", "z", "y", "B", "C", "A")),
        _skips(planner, call),
        planner.array("state", lambda state: state[..., 0] if states else state.new_empty(0)),
        integers(call.state.stride(3), channels, states, batch * heads * slices),
        *map(divisor, (slices, heads, heads // groups)),
    )
    return planner.plan()
