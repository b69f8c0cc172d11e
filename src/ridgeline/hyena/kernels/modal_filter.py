"""Plan launches of modal_filter.cu."""

from __future__ import annotations

from pathlib import Path

from ridgeline.hyena.calls import ModalFilterCall, modal_filter_results
from ridgeline.runtime.dispatch import Implementation
from ridgeline.runtime.launch import Kernel, Planner, ceil_div, integers

_THREADS = 128
_PASSES = 64
_OWN = 4
_MODE_BLOCK_BYTES = 64

KERNEL = Kernel(
    Path(__file__).with_suffix(".cu"),
    _THREADS,
    (_PASSES + 1) * _MODE_BLOCK_BYTES,
    THREADS=_THREADS,
    PASSES=_PASSES,
    OWN=_OWN,
)


def plan(call: ModalFilterCall) -> Implementation:
    groups, modes = call.residues.shape
    blocks = groups * ceil_div(call.length, _PASSES * _THREADS * _OWN)
    planner = Planner(call, {"h": modal_filter_results(call)[0]})
    arrays = map(planner.array, ("residues", "log_poles", "times", "h"))
    planner.launch(KERNEL, blocks, *arrays, integers(modes, call.length))
    return planner.plan()
