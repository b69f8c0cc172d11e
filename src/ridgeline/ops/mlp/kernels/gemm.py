"""Plan launches of skinny_gemm.cu and persistent_gemm.cu."""

from __future__ import annotations

from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ridgeline.ops.mlp import calls, routes
from ridgeline.ops.mlp.calls import DownCall, GradientCall, HiddenCall
from ridgeline.ops.mlp.routes import Direct, Mode, Pipeline, Route
from ridgeline.runtime import device as devices
from ridgeline.runtime.driver import BOX_VALUES
from ridgeline.runtime.launch import ELEMENT_NAMES, VECTOR_BYTES, Field, Kernel, Planner, ceil_div, divisor, integers
from ridgeline.runtime.layouts import as_rows
from ridgeline.runtime.operands import Need, fitted
from ridgeline.runtime.plans import Implementation

Call = HiddenCall | DownCall | GradientCall

_HERE = Path(__file__).parent
_MOST_LINES = 2**30  # the kernels count rows, outputs and inputs in 32 bits


@cache
def kernel_for(route: Route, mode: Mode, element: str, activation: int, whole: bool) -> Kernel:
    sizes = {name.upper(): value for name, value in asdict(route).items()}
    options = {"INPUT": element, "MODE": mode.value, "ACTIVATION": activation, "WHOLE": whole, "EARLY_START": 1}
    options["ARCHITECTURE_SPECIFIC"] = isinstance(route, Pipeline)
    return Kernel(_HERE / f"{route.name}.cu", route.threads, route.shared_bytes(mode), **sizes, **options)  # type: ignore[arg-type]


def targets(planner: Planner, rows: int, outputs: int, biases: tuple[str, str] = ("", "")) -> list[Field]:
    """Return the `Targets` of epilogue.cuh."""
    arrays = [planner.array(name, as_rows) for name in ("result", "gate", "up", "dgate", "dup")]
    return [*arrays, *map(planner.array, biases), integers(rows, outputs)]


def _mode(call: Call) -> Mode:
    return Mode.HIDDEN if isinstance(call, HiddenCall) else Mode.LINEAR if isinstance(call, DownCall) else Mode.GRADIENT


def _weights(call: Call) -> tuple[str, ...]:
    return ("w_gate", "w_up") if isinstance(call, HiddenCall) else ("w_down",)


def _sizes(call: Call) -> tuple[int, int, int]:
    """Return the rows, the outputs and the inputs."""
    outputs = getattr(call, _weights(call)[0]).shape[isinstance(call, GradientCall)]
    return call.x.shape[:-1].numel(), outputs, call.x.shape[-1]


def _has_whole_vectors(matrix: Tensor) -> bool:
    lines, values = matrix.shape
    pitch, unit = matrix.stride(0) if lines > 1 else values, VECTOR_BYTES // matrix.element_size()
    return values % unit == 0 and pitch % unit == 0 and pitch >= values


def route_of(call: Call, aligned: bool = True) -> Route | None:
    """Return the route for dense weights, at addresses that are `aligned` or not."""
    weights, sizes = [getattr(call, name) for name in _weights(call)], _sizes(call)
    if min(sizes) == 0 or max(sizes) > _MOST_LINES or any(w.stride(1) != 1 or w.dtype != call.x.dtype for w in weights):
        return None
    aligned = aligned and all(map(_has_whole_vectors, weights)) and sizes[2] * call.x.element_size() % VECTOR_BYTES == 0
    return routes.choose(devices.card(call.x.device), _mode(call), *sizes, call.x.element_size(), aligned)


def _plan_route(route: Route, call: Call) -> Implementation:
    mode, (rows, outputs, inputs) = _mode(call), _sizes(call)
    if isinstance(call, HiddenCall):
        planner, biases = Planner(call, calls.hidden_results(call)), ("b_gate", "b_up")
    elif isinstance(call, DownCall):
        planner, biases = Planner(call, calls.down_results(call)), ("b_down", "")
    else:
        planner, biases = Planner(call, calls.gradient_results(call)), ("", "")
    whole = isinstance(route, Direct) or outputs * call.x.element_size() % VECTOR_BYTES == 0
    kernel = kernel_for(route, mode, ELEMENT_NAMES[call.x.dtype], getattr(call, "activation", 0), whole)
    output_tiles, finished = ceil_div(outputs * mode.matrices, route.width), targets(planner, rows, outputs, biases)
    if isinstance(route, Direct):
        row_tiles = ceil_div(rows, route.rows)
        sources = [planner.array(name, as_rows) for name in ("x", *_weights(call), "")[:3]]
        planner.launch(kernel, row_tiles * output_tiles, *sources, *finished, integers(inputs), divisor(row_tiles))
        return planner.plan()

    row_tiles = ceil_div(rows, route.rows * route.cluster)
    clusters = min(row_tiles * output_tiles, devices.card(call.x.device).multiprocessors // route.cluster)
    box_lines = BOX_VALUES if mode is Mode.GRADIENT else route.width // max(mode.matrices, route.cluster)
    planner.launch(
        kernel,
        clusters * route.cluster,
        planner.boxes("x", min(route.rows, rows)),
        *(planner.boxes(name, box_lines) for name in _weights(call)),
        *finished,
        integers(ceil_div(inputs, route.slabs * BOX_VALUES), row_tiles, output_tiles),
        integers(routes.BAND_ROWS // (route.rows * route.cluster), clusters),
        integers(max(rows - route.rows, 0), max(route.rows - rows, 0)),
    )
    return planner.plan()


def _plan_aligned(call: Call, aligned: bool, unfused: Implementation) -> Implementation:
    route = route_of(call, aligned)
    if route is None:
        return unfused
    alignment = call.x.element_size() if isinstance(route, Direct) and not route.aligned else VECTOR_BYTES
    return fitted(call, {"x": Need(alignment, as_rows, apart=isinstance(route, Pipeline))}, partial(_plan_route, route))


def plan(call: Call, unfused: Implementation) -> Implementation:
    """Return the call's kernel, or `unfused`. Weights are never copied, so their addresses take part in the choice."""
    first, last = (call._fields.index(_weights(call)[i]) for i in (0, -1))
    plans: dict[bool, Implementation] = {}

    def run(call: Any) -> list[Tensor]:
        aligned = (call[first].data_ptr() | call[last].data_ptr()) % VECTOR_BYTES == 0
        if aligned not in plans:
            plans[aligned] = _plan_aligned(call, aligned, unfused)
        return plans[aligned](call)

    return run
