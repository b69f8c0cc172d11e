"""The NVFP4 family's cases: GEMM, GEMV, and the conversions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.bench import nvfp4_baselines
from ridgeline.bench.case import Case, Instance, for_reference
from ridgeline.ops.nvfp4 import api, reference
from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES, SCALE_DTYPE
from ridgeline.ops.nvfp4.kernels import gemm
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor
from ridgeline.runtime.device import why_no_kernels

_GEMV_TARGET, _CONVERSION_TARGET = 1.2, 1.5
_GEMV_PADDING = 128  # rows of b in GPU MODE's task
_GEMV_SCALE_BYTES = 64  # scales below 2, so that float16 holds the sums
ACTIVATION_SCALE = 8 / 2688  # for standard normal values


class Setting(NamedTuple):
    outputs: int
    inputs: int
    matrices: int = 1
    dtype: torch.dtype = torch.bfloat16

    @property
    def values(self) -> int:
        return self.outputs * self.inputs * self.matrices

    def dense(self, device: torch.device) -> Tensor:
        return torch.randn(self.outputs, self.inputs, device=device, dtype=self.dtype)

    def case(self, name: str, build: Callable[..., Instance], dense_values: int, **facts: Any) -> Case:
        shape = {"outputs": self.outputs, "inputs": self.inputs, "matrices": self.matrices}
        moved = self.values // BLOCK * (BLOCK_BYTES + 1) + dense_values * self.dtype.itemsize
        return Case(name, self.dtype, shape, moved, partial(build, self), **facts)


def _route(device: torch.device, name: str) -> str:
    return "portable" if why_no_kernels(device) else name


def exact_values(weight: NVFP4Tensor) -> Tensor:
    return reference.dequantize(*map(for_reference, (weight.codes, weight.scales, weight.global_scale)))


def quantized_parts(w: Tensor, global_scale: Tensor | None, rotation: int | None = None) -> list[Tensor]:
    found = api.quantize(w, global_scale=global_scale, rotation=rotation)
    return [found.codes, found.scales, found.global_scale]


def decode_parts(parts: list[Tensor]) -> Tensor:
    return exact_values(NVFP4Tensor(*parts))


def _linear(rows: int, setting: Setting, device: torch.device) -> Instance:
    weight = api.quantize(setting.dense(device) / setting.inputs**0.5)
    x = torch.randn(rows, setting.inputs, device=device, dtype=setting.dtype)
    parts = [] if why_no_kernels(device) else gemm.parts_of(x, weight.scales)
    return Instance(
        partial(api.linear, x, weight),
        lambda dtype: reference.linear(for_reference(x), exact_values(weight), None, dtype),
        _route(device, "/".join(route.name for route, _ in parts) or "expanded"),
        nvfp4_baselines.linear(x, weight),
    )


def _gemv(setting: Setting, device: torch.device) -> Instance:
    def operand(rows: int, width: int, high: int) -> Tensor:
        return torch.randint(high, (setting.matrices, rows, width), device=device, dtype=torch.uint8).permute(1, 2, 0)

    sides = (setting.outputs, _GEMV_PADDING)
    operands = [operand(rows, setting.inputs // 2, 256) for rows in sides]
    operands += [operand(rows, setting.inputs // BLOCK, _GEMV_SCALE_BYTES).view(SCALE_DTYPE) for rows in sides]
    return Instance(
        partial(api.gemv, *operands),
        lambda dtype: reference.gemv(*map(for_reference, operands)).to(dtype),
        _route(device, "gemv"),
    )


def _quantize(has_scale: bool, setting: Setting, device: torch.device) -> Instance:
    w = setting.dense(device)
    scale = torch.tensor(ACTIVATION_SCALE) if has_scale else w.abs().max().float().cpu() / 2688
    return Instance(
        partial(quantized_parts, w, scale.to(device) if has_scale else None),
        lambda _: reference.quantize(for_reference(w), for_reference(scale.to(device))),
        _route(device, "one pass" if has_scale else "two passes"),
        decode=decode_parts,
    )


def _dequantize(setting: Setting, device: torch.device) -> Instance:
    weight = api.quantize(setting.dense(device))
    return Instance(
        partial(weight.dequantize, setting.dtype),
        lambda dtype: exact_values(weight).to(dtype),
        _route(device, "one pass"),
    )


def linear_case(setting: Setting, rows: int, suffix: str = "") -> Case:
    name = f"linear, {rows:,} {'rows' if rows > 1 else 'row'}{suffix}"
    return setting.case(name, partial(_linear, rows), rows * (setting.inputs + setting.outputs), interleaved=True)


def gemv_case(setting: Setting, target: float | None = None) -> Case:
    setting = setting._replace(dtype=torch.float16)
    return setting.case("gemv", _gemv, setting.outputs * setting.matrices, target=target)


def conversion_cases(setting: Setting, target: float | None = None) -> Iterator[Case]:
    yield setting.case("quantize", partial(_quantize, False), setting.values, target=target)
    yield setting.case("quantize, scale given", partial(_quantize, True), setting.values, target=target)
    yield setting.case("dequantize", _dequantize, setting.values, target=target)


_LINEAR = [Setting(7168, 16384), Setting(14336, 4096), Setting(4096, 4096)]
_GEMV = [Setting(7168, 16384), Setting(4096, 7168, 8), Setting(7168, 2048, 4)]
_ROWS, _ROWS_BETWEEN = (1, 16, 64, 2048), (2, 8, 32, 128, 256, 512)
_NEIGHBOURS = [
    Setting(14336, 4096, dtype=torch.float16),
    Setting(14336, 4096, dtype=torch.float32),
    Setting(14328, 4112),
    Setting(4096, 14336),
    Setting(1024, 4096),
]


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if device.type != "cuda":
        setting = Setting(1536, 576, dtype=torch.float32)
        yield from (linear_case(setting, rows) for rows in (1, 64))
        yield from conversion_cases(setting)
        yield gemv_case(setting)
        return

    for setting in _LINEAR[1:2] if quick else _LINEAR:
        yield from (linear_case(setting, rows) for rows in sorted(_ROWS if quick else _ROWS + _ROWS_BETWEEN))
        yield from conversion_cases(setting, _CONVERSION_TARGET)
    yield from (gemv_case(setting, _GEMV_TARGET) for setting in (_GEMV[:1] if quick else _GEMV))
    for setting in [] if quick else _NEIGHBOURS:
        yield from (linear_case(setting, rows, ", neighbour") for rows in (1, 16))
