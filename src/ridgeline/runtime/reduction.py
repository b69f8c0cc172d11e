"""Plan launches of reduction.cu."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ridgeline.runtime.launch import WARP, Field, Kernel, Planner, ceil_div, describe, integers, kernel_name

QUAD = 4  # floats that a lane moves at once
_JOBS = 5
_FEW_BLOCKS = 1024  # too few to hide the latency of reading many partial sums
_FEW_PARTIALS = 16

NARROW, DEEP = (
    Kernel(
        Path(__file__).with_suffix(".cu"),
        warps * WARP,
        warps * WARP * QUAD * 4,
        name=kernel_name("reduce_partials"),
        JOBS=_JOBS,
        WARPS=warps,
        PDL=1,
    )
    for warps in (4, 16)
)


class Job(NamedTuple):
    """`target`, (outer, rows, columns), is the sum of `partials` consecutive slices of `source` for each of `outer`."""

    source: Field
    target: Field
    partials: int
    outer: int
    rows: int
    columns: int


def padded(columns: int) -> int:
    """Return the width of a source's rows."""
    return ceil_div(columns, QUAD) * QUAD


def launch(planner: Planner, jobs: Sequence[Job]) -> None:
    fields: list[Field] = []
    blocks, nothing = 0, Job(describe(None), describe(None), 0, 0, 0, 0)
    for job in (*jobs, *[nothing] * (_JOBS - len(jobs))):
        if job.target != nothing.target:
            blocks += ceil_div(job.outer * job.rows * ceil_div(job.columns, QUAD), WARP)
        fields += [job.source, job.target, integers(*job[2:], blocks)]
    is_deep = blocks < _FEW_BLOCKS and any(job.partials > _FEW_PARTIALS for job in jobs)
    planner.launch(DEEP if is_deep else NARROW, blocks, *fields)
