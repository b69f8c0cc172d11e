"""The Hadamard family's cases: the transform at every size, its options, and rotation fused with quantisation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.bench import baselines
from ridgeline.bench.case import Baselines, Case, Instance, for_reference
from ridgeline.bench.nvfp4 import ACTIVATION_SCALE, decode_parts, quantized_parts
from ridgeline.ops.hadamard import matrices, reference, routes
from ridgeline.ops.hadamard.api import hadamard
from ridgeline.ops.nvfp4 import api as nvfp4
from ridgeline.ops.nvfp4 import reference as nvfp4_reference
from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES
from ridgeline.ops.nvfp4.kernels.conversions import FUSED_ROTATIONS
from ridgeline.runtime import device as devices

_VALUES, _VALUES_OFF_THE_GPU = 2**27, 2**21
_LARGEST_USUAL = 32768
_TARGET, _TIGHT_TARGET, _TIGHT_SIZES = 1.5, 1.15, (32, 4096)
_QUICK_SIZES = (128, 4096, 14336, 32768)
_LARGER_SIZES = (2**16, 2**17, 2**18, 2**19, 2**20, 49152, 40960, 57344, 917504)
_WIDTH = 4096  # of the matrices that are rotated in blocks


class Setting(NamedTuple):
    dtype: torch.dtype
    values: int

    def input(self, width: int, device: torch.device, gap: int = 0) -> Tensor:
        return torch.randn(self.values // width, width + gap, device=device, dtype=self.dtype)[:, :width]

    def case(self, name: str, width: int, build: Callable[..., Instance], packs: bool = False, **facts: Any) -> Case:
        rows, size = self.values // width, self.dtype.itemsize
        moved = rows * width * (BLOCK * size + (BLOCK_BYTES + 1 if packs else BLOCK * size)) // BLOCK
        return Case(name, self.dtype, {"rows": rows, "width": width}, moved, partial(build, self), **facts)


def _baselines(x: Tensor) -> Baselines:
    package, size = baselines.optional("fast_hadamard_transform"), x.shape[-1]
    if package is None or not x.is_cuda or size > _LARGEST_USUAL:
        return {}
    order = matrices.factors(size)[0]
    name = f"hadamard_transform_{order}N" if order > 1 else "hadamard_transform"
    return {"fast-hadamard-transform": lambda: partial(getattr(package, name), x, size**-0.5)}


def transform_instance(
    setting: Setting,
    device: torch.device,
    *,
    width: int,
    block_size: int | None = None,
    signed: bool = False,
    inverse: bool = False,
    gap: int = 0,
) -> Instance:
    x = setting.input(width, device, gap)
    signs = torch.randn(width, device=device).sign().to(torch.int8) | 1 if signed else None
    route = "portable"
    if devices.why_no_kernels(device) is None:
        passes = routes.choose(devices.gpu(device), block_size or width, x.itemsize, not (signed or gap))
        route = "one pass" if len(passes) == 1 else "two passes"
    moved_signs = None if signs is None else for_reference(signs)
    return Instance(
        partial(hadamard, x, block_size=block_size, inverse=inverse, signs=signs),
        lambda dtype: reference.hadamard(for_reference(x), None, block_size, inverse, moved_signs, dtype),
        route,
        {} if signed or block_size else _baselines(x),
    )


def rotated_instance(setting: Setting, device: torch.device, *, rotation: int, has_scale: bool) -> Instance:
    """Near a tie either neighbour is right, so the error is that against the values before rounding."""
    w = setting.input(_WIDTH, device)
    given = torch.tensor(ACTIVATION_SCALE, device=device) if has_scale else None

    def rotated(dtype: torch.dtype) -> Tensor:
        exact = reference.hadamard(for_reference(w), block_size=rotation)
        scale = exact.abs().max().float() / 2688 if given is None else for_reference(given)
        return exact if dtype is torch.float64 else nvfp4_reference.quantize(exact, scale)

    return Instance(
        partial(quantized_parts, w, given, rotation),
        rotated,
        "portable" if devices.why_no_kernels(device) else "fused",
        {"quantize alone": lambda: partial(nvfp4.quantize, w, global_scale=given)},
        decode=decode_parts,
    )


def _target(size: int) -> float | None:
    if size.bit_count() > 1 or _TIGHT_SIZES[1] < size:
        return _TARGET if size <= _LARGEST_USUAL else None
    return _TIGHT_TARGET if size >= _TIGHT_SIZES[0] else None


def size_case(setting: Setting, size: int, target: float | None) -> Case:
    return setting.case(f"n = {size:,}", size, partial(transform_instance, width=size), target=target)


def _option_cases(setting: Setting) -> Iterator[Case]:
    for size in (128, 4096, 14336):
        yield setting.case(f"n = {size:,}, signs", size, partial(transform_instance, width=size, signed=True))
        inverse = partial(transform_instance, width=size, signed=True, inverse=True)
        yield setting.case(f"n = {size:,}, signs, inverse", size, inverse)
    yield setting.case("n = 4,096, rows apart", 4096, partial(transform_instance, width=4096, gap=2048))
    yield setting.case(
        "13,696 by 128, signs", 13696, partial(transform_instance, width=13696, block_size=128, signed=True)
    )


def _quantize_case(setting: Setting, rotation: int, has_scale: bool) -> Case:
    build = partial(rotated_instance, rotation=rotation, has_scale=has_scale)
    name = f"quantize, rotation {rotation}" + (", scale given" if has_scale else "")
    return setting.case(name, _WIDTH, build, packs=True, interleaved=True)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if device.type != "cuda":
        setting = Setting(torch.float32, _VALUES_OFF_THE_GPU)
        yield from (size_case(setting, size, None) for size in _QUICK_SIZES)
        return

    one_pass = sorted((size for size in matrices.SIZES if size <= _LARGEST_USUAL), key=matrices.factors)
    for dtype in (torch.bfloat16,) if quick else (torch.bfloat16, torch.float16, torch.float32):
        setting = Setting(dtype, _VALUES)
        yield from (size_case(setting, n, _target(n)) for n in (_QUICK_SIZES if quick else (*one_pass, *_LARGER_SIZES)))
        if quick:
            yield _quantize_case(setting, FUSED_ROTATIONS[0], True)
            return
        yield from _option_cases(setting)
        yield from (_quantize_case(setting, size, given) for given in (True, False) for size in FUSED_ROTATIONS)
