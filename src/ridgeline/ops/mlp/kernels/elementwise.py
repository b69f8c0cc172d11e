"""Plan launches of elementwise.cu."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ridgeline.ops.mlp.kernels.gemm import targets
from ridgeline.ops.mlp.routes import Mode
from ridgeline.runtime.launch import ELEMENT_NAMES, VECTOR_BYTES, Kernel, Planner, ceil_div, divisor
from ridgeline.runtime.layouts import as_rows
from ridgeline.runtime.plans import Implementation

_THREADS = 256


class Finish(NamedTuple):
    """Stored products, and the targets of epilogue.cuh. Each starts aligned if its rows are whole vectors."""

    first: Tensor
    second: Tensor | None  # up, beside gate; the hidden values' gradient comes alone
    activation: int
    result: Tensor | None
    gate: Tensor | None = None
    up: Tensor | None = None
    dgate: Tensor | None = None
    dup: Tensor | None = None


@cache
def kernel_for(mode: Mode, element: str, activation: int, whole: bool) -> Kernel:
    options = {"ACTIVATION": activation, "WHOLE": whole, "THREADS": _THREADS, "EARLY_START": 1}
    return Kernel(Path(__file__).parent / "elementwise.cu", _THREADS, 0, INPUT=element, MODE=mode.value, **options)


def _plan(call: Finish) -> Implementation:
    planner, (rows, outputs) = Planner(call, {}), as_rows(call.first).shape
    mode, row_bytes = Mode.GRADIENT if call.second is None else Mode.HIDDEN, outputs * call.first.element_size()
    spans = ceil_div(row_bytes, VECTOR_BYTES)
    planner.launch(
        kernel_for(mode, ELEMENT_NAMES[call.first.dtype], call.activation, row_bytes % VECTOR_BYTES == 0),
        rows // _THREADS * spans + ceil_div(rows % _THREADS * spans, _THREADS),
        *(planner.array(name, as_rows) for name in ("first", "second")),
        *targets(planner, rows, outputs),
        divisor(spans),
    )
    return planner.plan()


def planned() -> Callable[[Finish], None]:
    """Return what runs calls of one shape, whose two products are one tensor's halves or not."""
    plans: dict[bool, Implementation] = {}

    def run(call: Finish) -> None:
        dense = call.first.is_contiguous()
        if dense not in plans:
            plans[dense] = _plan(call)
        plans[dense](call)

    return run
