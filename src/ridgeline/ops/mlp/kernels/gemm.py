"""Plan launches of skinny_gemm.cu and persistent_gemm.cu."""

from __future__ import annotations

from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ridgeline.ops.mlp import calls, routes
from ridgeline.ops.mlp.calls import DownCall, GateUpBackwardCall, GateUpCall
from ridgeline.ops.mlp.routes import Mode, PersistentGemm, Route, SkinnyGemm
from ridgeline.runtime import device as devices
from ridgeline.runtime.driver import BOX_COLUMNS
from ridgeline.runtime.launch import (
    ELEMENT_NAMES,
    VECTOR_BYTES,
    Field,
    Kernel,
    Planner,
    ceil_div,
    divisor,
    integers,
    kernel_name,
)
from ridgeline.runtime.layouts import as_rows
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation, by_key

Call = GateUpCall | DownCall | GateUpBackwardCall

_HERE = Path(__file__).parent
_MOST_ROWS = 2**30  # the kernels count rows, outputs and inputs in 32 bits


@cache
def kernel_for(route: Route, mode: Mode, element: str, activation: int, whole: bool) -> Kernel:
    sizes = {name.upper(): value for name, value in asdict(route).items()}
    options = {"INPUT": element, "MODE": mode.value, "ACTIVATION": activation, "WHOLE": whole, "PDL": 1}
    options["ARCHITECTURE_SPECIFIC"] = isinstance(route, PersistentGemm)
    return Kernel(
        _HERE / f"{route.name}.cu",
        route.threads,
        route.shared_bytes(mode),
        name=kernel_name("mlp", mode.value.lower(), route.name, f"{route.rows}x{route.width}", element),
        **sizes,
        **options,
    )  # type: ignore[arg-type]


def epilogue_params(planner: Planner, rows: int, outputs: int, biases: tuple[str, str] = ("", "")) -> list[Field]:
    """Return the `Targets` of epilogue.cuh."""
    arrays = [planner.array(name, as_rows) for name in ("result", "gate", "up", "dgate", "dup")]
    return [*arrays, *map(planner.array, biases), integers(rows, outputs)]


def _mode(call: Call) -> Mode:
    return (
        Mode.GATE_UP if isinstance(call, GateUpCall) else Mode.LINEAR if isinstance(call, DownCall) else Mode.BACKWARD
    )


def _weights(call: Call) -> tuple[str, ...]:
    return ("w_gate", "w_up") if isinstance(call, GateUpCall) else ("w_down",)


def _sizes(call: Call) -> tuple[int, int, int]:
    """Return the rows, the outputs and the inputs."""
    outputs = getattr(call, _weights(call)[0]).shape[1 if isinstance(call, GateUpBackwardCall) else 0]
    return call.x.shape[:-1].numel(), outputs, call.x.shape[-1]


def _has_whole_vectors(matrix: Tensor) -> bool:
    rows, columns = matrix.shape
    pitch, unit = matrix.stride(0) if rows > 1 else columns, VECTOR_BYTES // matrix.element_size()
    return columns % unit == 0 and pitch % unit == 0 and pitch >= columns


def route_of(call: Call, aligned: bool = True) -> Route | None:
    """Return the route for dense weights, at addresses that are `aligned` or not."""
    weights, sizes = [getattr(call, name) for name in _weights(call)], _sizes(call)
    if min(sizes) == 0 or max(sizes) > _MOST_ROWS or any(w.stride(1) != 1 or w.dtype != call.x.dtype for w in weights):
        return None
    aligned = aligned and all(map(_has_whole_vectors, weights)) and sizes[2] * call.x.element_size() % VECTOR_BYTES == 0
    return routes.choose(devices.gpu(call.x.device), _mode(call), *sizes, call.x.element_size(), aligned)


def _plan_route(route: Route, call: Call) -> Implementation:
    mode, (rows, outputs, inputs) = _mode(call), _sizes(call)
    if isinstance(call, GateUpCall):
        planner, biases = Planner(call, calls.gate_up_results(call)), ("b_gate", "b_up")
    elif isinstance(call, DownCall):
        planner, biases = Planner(call, calls.down_results(call)), ("b_down", "")
    else:
        planner, biases = Planner(call, calls.backward_results(call)), ("", "")
    whole = isinstance(route, SkinnyGemm) or outputs * call.x.element_size() % VECTOR_BYTES == 0
    kernel = kernel_for(route, mode, ELEMENT_NAMES[call.x.dtype], getattr(call, "activation", 0), whole)
    output_tiles, epilogue = (
        ceil_div(outputs * mode.matrices, route.width),
        epilogue_params(planner, rows, outputs, biases),
    )
    if isinstance(route, SkinnyGemm):
        row_tiles = ceil_div(rows, route.rows)
        sources = [planner.array(name, as_rows) for name in ("x", *_weights(call), "")[:3]]
        planner.launch(kernel, row_tiles * output_tiles, *sources, *epilogue, integers(inputs), divisor(row_tiles))
        return planner.plan()

    row_tiles = ceil_div(rows, route.rows * route.cluster)
    clusters = min(row_tiles * output_tiles, devices.gpu(call.x.device).sm_count // route.cluster)
    box_rows = BOX_COLUMNS if mode is Mode.BACKWARD else route.width // max(mode.matrices, route.cluster)
    planner.launch(
        kernel,
        clusters * route.cluster,
        planner.tensor_map("x", min(route.rows, rows)),
        *(planner.tensor_map(name, box_rows) for name in _weights(call)),
        *epilogue,
        integers(ceil_div(inputs, route.k_chunks * BOX_COLUMNS), row_tiles, output_tiles),
        integers(routes.RASTER_ROWS // (route.rows * route.cluster), clusters),
        integers(max(rows - route.rows, 0), max(route.rows - rows, 0)),
    )
    return planner.plan()


def _plan_aligned(call: Call, aligned: bool, unfused: Implementation) -> Implementation:
    route = route_of(call, aligned)
    if route is None:
        return unfused
    alignment = call.x.element_size() if isinstance(route, SkinnyGemm) and not route.aligned else VECTOR_BYTES
    return ensure_layout(
        call,
        {"x": Requirement(alignment, as_rows, apart=isinstance(route, PersistentGemm))},
        partial(_plan_route, route),
    )


def plan(call: Call, unfused: Implementation) -> Implementation:
    """Return the call's kernel, or `unfused`. Weights are never copied, so their addresses take part in the choice."""
    first, last = (call._fields.index(_weights(call)[i]) for i in (0, -1))

    def is_aligned(call: Any) -> bool:
        return (call[first].data_ptr() | call[last].data_ptr()) % VECTOR_BYTES == 0

    return by_key(is_aligned, partial(_plan_aligned, unfused=unfused))
