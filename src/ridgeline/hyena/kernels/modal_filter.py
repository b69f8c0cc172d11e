"""Plan launches of modal_filter.cu."""

from __future__ import annotations

from pathlib import Path

from ridgeline.hyena.calls import ModalFilterCall, modal_filter_results
from ridgeline.runtime.dispatch import Implementation
from ridgeline.runtime.launch import Kernel, Plan, ceil_div, describe, integers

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
    if blocks == 0:
        return modal_filter_results
    (h,) = modal_filter_results(call)
    arrays = [(call._fields.index(name), describe(getattr(call, name))) for name in ("residues", "log_poles", "times")]
    return Plan(KERNEL, blocks, call, [h], 1, [*arrays, (len(call), describe(h))], [integers(modes, call.length)])
