"""Pure functions from the experts' shapes and the GPU to a route."""

from __future__ import annotations

from typing import NamedTuple

from ridgeline.ops.nvfp4.routes import Gemv, GroupedGemm, choose_grouped
from ridgeline.runtime.device import HOPPER, Gpu
from ridgeline.runtime.launch import ceil_div

_STEP = 256  # values of K that a warp of the GEMV takes at a time
_WARPS = (8, 4, 2, 1)  # of a CTA
_FEW_PAIRS_AN_EXPERT, _FEW_PAIRS = 1.5, 16


class _Kind(NamedTuple):
    prefetch_distance: int
    sm_warps: int  # that an SM then has registers for
    fewest_warps: int


_UP, _DOWN = _Kind(1, 24, 1), _Kind(2, 16, 2)


class Shape(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    hidden: int
    intermediate: int
    outputs: int
    first_matrices: int


class Phase(NamedTuple):
    """A launch of expert_gemv.cu."""

    gemv: Gemv
    k_warps: int  # that divide K; the others take other experts


class Gemvs(NamedTuple):
    up: Phase
    down: Phase


def _phase(gpu: Gpu, kind: _Kind, ctas: int, most_groups: int, width: int) -> Phase:
    """Give a CTA as many warps as have work and can all run at once."""
    room, steps = kind.sm_warps * gpu.sm_count // ctas, most_groups * ceil_div(width, _STEP)
    warps = max(next(n for n in _WARPS if n == 1 or (n <= room and n // 2 < steps)), kind.fewest_warps)
    groups = next(n for n in _WARPS if n <= min(warps, most_groups))
    return Phase(Gemv(warps, kind.sm_warps // warps, kind.prefetch_distance), warps // groups)


def choose_gemvs(gpu: Gpu, shape: Shape) -> Gemvs:
    up_ctas = shape.tokens * shape.top_k * ceil_div(shape.first_matrices * shape.intermediate, Gemv.outputs)
    down_ctas = shape.tokens * ceil_div(shape.outputs, Gemv.outputs)
    up = _phase(gpu, _UP if gpu.architecture == HOPPER else _DOWN, up_ctas, 1, shape.hidden)
    return Gemvs(up, _phase(gpu, _DOWN, down_ctas, shape.top_k, shape.intermediate))


def choose(gpu: Gpu, shape: Shape, itemsize: int) -> Gemvs | GroupedGemm | None:
    """Return None where the weights are to be expanded for PyTorch's GEMM.

    The GEMVs read an expert once for each of its tokens. The GEMMs read it once, after three small launches.
    """
    if itemsize != 2 or 0 in shape:
        return None
    if shape.tokens * shape.top_k <= max(_FEW_PAIRS_AN_EXPERT * shape.experts, _FEW_PAIRS):
        return choose_gemvs(gpu, shape)
    has_whole_steps = shape.hidden % GroupedGemm.width_multiple == shape.intermediate % GroupedGemm.width_multiple == 0
    return choose_grouped(gpu) if has_whole_steps and shape.outputs % GroupedGemm.output_multiple == 0 else None
