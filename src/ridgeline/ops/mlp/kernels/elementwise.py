"""Plan launches of elementwise.cu."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ridgeline.ops.mlp.kernels.gemm import epilogue_params
from ridgeline.ops.mlp.routes import Mode
from ridgeline.runtime.launch import ELEMENT_NAMES, VECTOR_BYTES, Kernel, Planner, ceil_div, divisor, kernel_name
from ridgeline.runtime.layouts import as_rows
from ridgeline.runtime.plans import Implementation, by_key

_THREADS = 256


class EpilogueCall(NamedTuple):
    """The GEMMs' results, and the arrays of epilogue.cuh. Each starts aligned if its rows are whole vectors."""

    first: Tensor
    second: Tensor | None  # up, beside gate; the intermediate activations' gradient comes alone
    activation: int
    result: Tensor | None
    gate: Tensor | None = None
    up: Tensor | None = None
    dgate: Tensor | None = None
    dup: Tensor | None = None


@cache
def kernel_for(mode: Mode, element: str, activation: int, whole: bool) -> Kernel:
    options = {"ACTIVATION": activation, "WHOLE": whole, "THREADS": _THREADS, "PDL": 1}
    return Kernel(
        Path(__file__).parent / "elementwise.cu",
        _THREADS,
        0,
        name=kernel_name("mlp", mode.value.lower(), "elementwise", element),
        INPUT=element,
        MODE=mode.value,
        **options,
    )


def _plan(call: EpilogueCall) -> Implementation:
    planner, (rows, outputs) = Planner(call, {}), as_rows(call.first).shape
    mode, row_bytes = Mode.BACKWARD if call.second is None else Mode.GATE_UP, outputs * call.first.element_size()
    vectors = ceil_div(row_bytes, VECTOR_BYTES)
    planner.launch(
        kernel_for(mode, ELEMENT_NAMES[call.first.dtype], call.activation, row_bytes % VECTOR_BYTES == 0),
        rows // _THREADS * vectors + ceil_div(rows % _THREADS * vectors, _THREADS),
        *(planner.array(name, as_rows) for name in ("first", "second")),
        *epilogue_params(planner, rows, outputs),
        divisor(vectors),
    )
    return planner.plan()


def planned() -> Implementation:
    """Return what runs calls of one shape, whose two inputs are one tensor's halves or not."""
    return by_key(lambda call: call.first.is_contiguous(), lambda call, _: _plan(call))
