"""Plan launches of amax.cu, quantize.cu and dequantize.cu."""

from __future__ import annotations

from functools import cache, partial
from pathlib import Path

import torch

from ridgeline.ops.hadamard.kernels.transform import signs_requirement
from ridgeline.ops.nvfp4 import calls
from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES, DequantizeCall, QuantizeCall, RotateCall
from ridgeline.ops.nvfp4.kernels import fp4_hardware
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import (
    ELEMENT_DTYPES,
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
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation

FUSED_ROTATIONS = (16, 32, 64, 128)
_HERE = Path(__file__).parent
_THREADS = 256
_SHARED_BYTES, _TABLE_BYTES = 4 * _THREADS // WARP, 4096  # the second as in thresholds.cuh
_AMAX_LOADS, _AMAX_BLOCKS, _ROTATED_AMAX_BLOCKS = 8, 4, 3  # blocks for each SM
_CHUNK, _QUANTIZE_WAVES = 2 * _THREADS, 2  # the first as in chunks.cuh
_WORD_VALUES, _WORDS = 8, 4
_DENSE_SCALE = Requirement(torch.float32.itemsize)


def _pace(element: str, search: bool, rotation: int) -> tuple[int, bool]:
    """Return how many blocks of quantize.cu an SM has registers for, and whether they load ahead."""
    if search:
        return 3, False
    return (2, True) if element == "f32" else (4, not rotation)


@cache
def amax_kernel(element: str, rotation: int = 0, sign_bytes: int = 0) -> Kernel:
    options = {"THREADS": _THREADS, "LOADS": _AMAX_LOADS, "ROTATION": rotation, "SIGN_BYTES": sign_bytes}
    options["BLOCKS_PER_SM"] = _ROTATED_AMAX_BLOCKS if rotation and sign_bytes < 2 else 1
    return Kernel(
        _HERE / "amax.cu",
        _THREADS,
        _SHARED_BYTES,
        name=kernel_name("nvfp4_amax", element, rotated=rotation > 0),
        INPUT=element,
        **options,
        PDL=1,
    )


@cache
def quantize_kernel(
    element: str, search: bool, per_row: bool, rotation: int = 0, sign_bytes: int = 0, in_hardware: bool = False
) -> Kernel:
    blocks_per_sm, prefetches = _pace(element, search, rotation)
    sizes = {"THREADS": _THREADS, "BLOCKS_PER_SM": blocks_per_sm, "PREFETCHES": prefetches}
    options = {"SEARCH": search, "PER_ROW": per_row, "ROTATION": rotation, "SIGN_BYTES": sign_bytes, "PDL": 1}
    return Kernel(
        _HERE / "quantize.cu",
        _THREADS,
        _TABLE_BYTES,
        name=kernel_name("nvfp4_quantize", element, search=search, rotated=rotation > 0, cvt=in_hardware),
        INPUT=element,
        **sizes,
        **options,
        **fp4_hardware.macros(in_hardware),
    )


@cache
def dequantize_kernel(element: str) -> Kernel:
    return Kernel(
        _HERE / "dequantize.cu",
        _THREADS,
        name=kernel_name("nvfp4_dequantize", element),
        OUTPUT=element,
        THREADS=_THREADS,
        WORDS=_WORDS,
        PDL=1,
    )


def _flat(planner: Planner, name: str) -> Field:
    return planner.array(name, torch.flatten)


def _global_scale(planner: Planner, rows: int) -> Field:
    return planner.array("global_scale", partial(calls.scale_of_rows, rows=rows))


def _plan_quantize(in_hardware: bool, call: QuantizeCall | RotateCall) -> Implementation:
    w, element = call.w, ELEMENT_NAMES[call.w.dtype]
    rotation, signs = (call.rotation, call.signs) if isinstance(call, RotateCall) else (0, None)
    sign_bytes, sm_count = 0 if signs is None else signs.element_size(), devices.gpu(w.device).sm_count
    blocks, vectors = w.numel() // BLOCK, w.nbytes // VECTOR_BYTES
    finds_scale, per_row = call.global_scale is None, call.global_scale is not None and call.global_scale.numel() > 1
    most_amaxes = (_ROTATED_AMAX_BLOCKS if rotation else _AMAX_BLOCKS) * sm_count
    amaxes = min(ceil_div(vectors, _THREADS * _AMAX_LOADS), most_amaxes) if finds_scale else 0
    scratch = {"amaxes": w.new_empty(amaxes, dtype=torch.int32)} if amaxes else {}
    planner = Planner(call, calls.quantize_results(call), scratch)
    sources = (_flat(planner, "w"), planner.array("signs"), planner.array("amaxes"))
    planner.launch(amax_kernel(element, rotation, sign_bytes), amaxes, *sources, integers(blocks, amaxes))
    chunks, (blocks_per_sm, prefetches) = ceil_div(blocks, _CHUNK), _pace(element, call.search, rotation)
    grid = max(min(chunks, (1 if prefetches else _QUANTIZE_WAVES) * blocks_per_sm * sm_count), 1 if finds_scale else 0)
    planner.launch(
        quantize_kernel(element, call.search, per_row, rotation, sign_bytes, in_hardware),
        grid,
        *sources,
        _global_scale(planner, w.shape[:-1].numel()),
        *(_flat(planner, name) for name in ("codes", "scales", "found_scale")),
        integers(blocks, w.shape[-1] // BLOCK, amaxes, grid),
    )
    return planner.plan()


def _trial(element: str, device: torch.device, in_hardware: bool) -> list[torch.Tensor]:
    """Each block has a 6, so its scale is 1, and the quarters beside it include every tie."""
    w = torch.randint(-24, 25, (256, BLOCK), generator=torch.Generator().manual_seed(0), device="cpu") / 4
    w[:, 0], w[128:] = 6, w[128:] / 7
    call = QuantizeCall(
        w.to(device, ELEMENT_DTYPES[element]), torch.ones((), device=device, dtype=torch.float32), False
    )
    return [each.view(torch.uint8) for each in _plan_quantize(in_hardware, call)(call)[:2]]


def plan_quantize(call: QuantizeCall | RotateCall) -> Implementation:
    in_hardware = fp4_hardware.is_trusted("nvfp4.quantize", _trial, ELEMENT_NAMES[call.w.dtype], call.w.device)
    requirements = {"w": Requirement(VECTOR_BYTES), "global_scale": _DENSE_SCALE}
    return ensure_layout(
        call,
        requirements | ({"signs": signs_requirement(call.signs)} if isinstance(call, RotateCall) else {}),
        partial(_plan_quantize, in_hardware),
    )


def _plan_dequantize(call: DequantizeCall) -> Implementation:
    planner, words = Planner(call, calls.dequantize_results(call)), 2 * call.codes.numel() // _WORD_VALUES
    planner.launch(
        dequantize_kernel(ELEMENT_NAMES[call.dtype]),
        ceil_div(words, _THREADS * _WORDS),
        _flat(planner, "codes"),
        _flat(planner, "scales"),
        _global_scale(planner, call.codes.shape[:-1].numel()),
        _flat(planner, "w"),
        integers(words),
        divisor(2 * call.codes.shape[-1] // _WORD_VALUES),
    )
    return planner.plan()


def plan_dequantize(call: DequantizeCall) -> Implementation:
    requirements = {"codes": Requirement(BLOCK_BYTES), "scales": Requirement(1), "global_scale": _DENSE_SCALE}
    return ensure_layout(call, requirements, _plan_dequantize)
