"""Pure functions from the experts' shapes and the GPU to a route."""

from __future__ import annotations

from typing import NamedTuple

from ridgeline.ops.nvfp4.routes import Gemv, GroupedGemm, choose_grouped
from ridgeline.runtime.device import Gpu
from ridgeline.runtime.launch import ceil_div

_STEP = 256  # values of K that a warp of the GEMV takes at a time
_SM_WARPS, _MOST_WARPS = 16, 8  # that an SM has registers for, and of a CTA
_FEW_PAIRS_AN_EXPERT, _FEW_PAIRS = 1.5, 16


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


def _phase(gpu: Gpu, ctas: int, most_groups: int, width: int) -> Phase:
    """Give a CTA as many warps as have work and can all run at once."""
    room = _SM_WARPS * gpu.sm_count // ctas
    warps = next((n for n in (_MOST_WARPS, 4, 2) if n <= room and n // 2 < most_groups * ceil_div(width, _STEP)), 2)
    groups = next(n for n in (_MOST_WARPS, 4, 2, 1) if n <= min(warps, most_groups))
    return Phase(Gemv(warps, _SM_WARPS // warps), warps // groups)


def choose_gemvs(gpu: Gpu, shape: Shape) -> Gemvs:
    up_ctas = shape.tokens * shape.top_k * ceil_div(shape.first_matrices * shape.intermediate, Gemv.outputs)
    down_ctas = shape.tokens * ceil_div(shape.outputs, Gemv.outputs)
    return Gemvs(_phase(gpu, up_ctas, 1, shape.hidden), _phase(gpu, down_ctas, shape.top_k, shape.intermediate))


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
