"""The gated MLP's cases: inference with either layout of weights or with 4-bit ones, and training."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.bench import mlp_baselines
from ridgeline.bench.case import Baselines, Case, Instance, for_reference
from ridgeline.bench.mlp_baselines import Function
from ridgeline.ops.mlp import calls, reference
from ridgeline.ops.mlp.api import as_matrix, gated_mlp
from ridgeline.ops.mlp.kernels import gemm
from ridgeline.ops.nvfp4 import api as nvfp4
from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES
from ridgeline.runtime.device import why_no_kernels

_DECODE_ROWS, _DECODE_TARGET = 16, 1.1
_ROUNDS = 30  # differences of 2% matter here


class Setting(NamedTuple):
    rows: int
    hidden: int
    intermediate: int
    dtype: torch.dtype = torch.bfloat16
    slow_baselines: bool = True

    def inputs(self, device: torch.device, apart: bool = False) -> list[Any]:
        random = partial(torch.randn, device=device, dtype=self.dtype)
        both = random(2, self.intermediate, self.hidden) / self.hidden**0.5
        down = random(self.hidden, self.intermediate) / self.intermediate**0.5
        return [random(1, self.rows, self.hidden), *(w.clone() if apart else w for w in both), down]

    def baselines(self, device: torch.device, run: Callable[[Function], Any], training: bool = False) -> Baselines:
        found = mlp_baselines.functions(device, (self, training), self.slow_baselines)
        found |= {} if training else {"bare products": lambda: mlp_baselines.bare}

        def prepare(function: Callable[[], Function]) -> Callable[[], Any]:
            return partial(run, function())

        return {name: partial(prepare, function) for name, function in found.items()}

    def case(self, name: str, build: Callable[..., Instance], passes: int = 1, **facts: Any) -> Case:
        weight_bytes = facts.pop("weight_bytes", self.dtype.itemsize)
        moved = self.hidden * (3 * self.intermediate * weight_bytes + 2 * self.rows * self.dtype.itemsize)
        shape = {"rows": self.rows, "hidden": self.hidden, "intermediate": self.intermediate}
        build = partial(build, self)
        return Case(name, self.dtype, shape, int(passes * moved), build, interleaved=True, rounds=_ROUNDS, **facts)


def _route(x: Tensor, gate: Tensor, up: Tensor, _: Tensor) -> str:
    if why_no_kernels(x.device):
        return "portable"
    route = gemm.route_of(calls.GateUpCall(x, 0, *as_matrix(gate, None), *as_matrix(up, None), False))
    return route.name if route else "cuBLAS"


def _definition(dtype: torch.dtype, x: Tensor, *weights: Tensor) -> Tensor:
    return reference.gated_mlp(x, weights, dtype=dtype)


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [for_reference(tensor).to(dtype) for tensor in tensors]


def _inference(apart: bool, setting: Setting, device: torch.device) -> Instance:
    inputs = setting.inputs(device, apart)
    return Instance(
        partial(gated_mlp, *inputs),
        lambda dtype: _definition(dtype, *_cast(inputs, dtype)),
        _route(*inputs),
        setting.baselines(device, lambda function: function(*inputs)),
    )


def _packed(setting: Setting, device: torch.device) -> Instance:
    x, *weights = setting.inputs(device)
    gate, up, down = packed = [nvfp4.quantize(w) for w in weights]
    dense = cache(lambda: [w.dequantize(x.dtype) for w in packed])
    return Instance(
        partial(gated_mlp, x, gate, up, down),
        lambda dtype: _definition(dtype, *_cast([x, *(w.dequantize() for w in packed)], dtype)),
        "portable" if why_no_kernels(device) else "NVFP4",
        setting.baselines(device, lambda function: function(x, *dense())),
    )


def _both_passes(function: Function, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def _training(recompute: bool, setting: Setting, device: torch.device) -> Instance:
    inputs = setting.inputs(device)
    dy = torch.randn_like(inputs[0])
    return Instance(
        partial(_both_passes, partial(gated_mlp, recompute=recompute), dy, *inputs),
        lambda dtype: _both_passes(partial(_definition, dtype), *_cast([dy, *inputs], dtype)),
        _route(*inputs),
        setting.baselines(device, lambda function: _both_passes(function, dy, *inputs), training=True),
    )


def inference_case(setting: Setting, name: str = "inference", apart: bool = False) -> Case:
    has_target = setting in _MAIN and setting.rows <= _DECODE_ROWS
    return setting.case(name, partial(_inference, apart), target=_DECODE_TARGET if has_target else None)


def packed_case(setting: Setting) -> Case:
    return setting.case("inference, NVFP4", _packed, weight_bytes=(BLOCK_BYTES + 1) / BLOCK)


def training_case(setting: Setting, recompute: bool = False) -> Case:
    return setting.case("training, recompute" if recompute else "training", partial(_training, recompute), passes=3)


_MAIN = [
    Setting(1, 4096, 14336),
    Setting(16, 4096, 14336),
    Setting(256, 512, 1024),
    Setting(2048, 4096, 11008),
    Setting(8192, 4096, 14336),
    Setting(16384, 1024, 3072),
]
_NEIGHBOURS = [
    *(Setting(rows, 4096, 14336) for rows in (8, 64, 128, 256, 1024)),
    *(Setting(rows, 576, 1536) for rows in (1, 2048)),
    *(Setting(rows, 4096, 14336, torch.float32) for rows in (1, 16, 1024)),
    Setting(2048, 4096, 11008, torch.float16),
    Setting(2047, 4096, 11000),
    Setting(256, 512, 431),
    Setting(65536, 4096, 11264),
]


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if device.type != "cuda":
        setting = Setting(256, 576, 1536, torch.float32)
        yield from (inference_case(setting._replace(rows=1)), inference_case(setting), training_case(setting))
        return
    if quick:
        few, many = (_MAIN[i]._replace(slow_baselines=False) for i in (0, 3))
        yield from (inference_case(few), packed_case(few), inference_case(many), training_case(many))
        return

    for setting in _MAIN:
        yield from (inference_case(setting), inference_case(setting, "inference, weights apart", apart=True))
        if setting.rows <= _DECODE_ROWS:
            yield packed_case(setting)
        else:
            yield from (training_case(setting, recompute) for recompute in (False, True))
    yield from (
        inference_case(setting._replace(slow_baselines=False), "inference, neighbour") for setting in _NEIGHBOURS
    )
