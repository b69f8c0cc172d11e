"""The arguments of the family's operations, and the layouts of their results."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.ops.mlp import chunks

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "identity")  # a call holds the index
UNGATED, GEMV_MATRICES = -1, 3


class Matrix(NamedTuple):
    """A layer's weights. Calls hold these four fields in a row, since an operator's arguments cannot nest."""

    weight: Tensor  # or NVFP4 codes, which have both kinds of scale
    scales: Any = None
    global_scale: Any = None
    bias: Tensor | None = None

    @property
    def is_packed(self) -> bool:
        return self.scales is not None

    @property
    def format(self) -> str:
        return "nvfp4" if self.is_packed else "dense" if self.global_scale is None else "fp8"


class GemvOnly(NamedTuple):
    """A layer with E4M3 weights, whose `global_scale` is one for each row. Only the fused GEMV reads such a matrix."""

    matrix: Matrix
    layer: Any

    def __call__(self, x: Tensor) -> Tensor:
        return self.layer(x)


class MLPCall(NamedTuple):
    x: Tensor
    activation: int
    w_gate: Tensor
    gate_scales: Tensor | None
    gate_global_scale: Tensor | None
    b_gate: Tensor | None
    w_up: Tensor
    up_scales: Tensor | None
    up_global_scale: Tensor | None
    b_up: Tensor | None
    w_down: Tensor
    down_scales: Tensor | None
    down_global_scale: Tensor | None
    b_down: Tensor | None
    chunk_rows: int  # or 0 for the default
    saved_parts: int  # the most pairs of gate and up values that are returned for the backward pass


class GateUpCall(NamedTuple):
    """From the input to the intermediate activations."""

    x: Tensor
    activation: int
    w_gate: Tensor
    gate_scales: Tensor | None
    gate_global_scale: Tensor | None
    b_gate: Tensor | None
    w_up: Tensor
    up_scales: Tensor | None
    up_global_scale: Tensor | None
    b_up: Tensor | None
    want_saved: bool


class DownCall(NamedTuple):
    """From the intermediate activations to the output."""

    x: Tensor
    w_down: Tensor
    down_scales: Tensor | None
    down_global_scale: Tensor | None
    b_down: Tensor | None


class GateUpBackwardCall(NamedTuple):
    """From the output's gradient, `x`, to those of the gate and up values."""

    x: Tensor
    activation: int
    w_down: Tensor
    down_scales: Tensor | None
    down_global_scale: Tensor | None
    b_down: Tensor | None
    gate: Tensor
    up: Tensor
    want_intermediate: bool


def gate_of(call: MLPCall | GateUpCall) -> Matrix:
    return Matrix(call.w_gate, call.gate_scales, call.gate_global_scale, call.b_gate)


def up_of(call: MLPCall | GateUpCall) -> Matrix:
    return Matrix(call.w_up, call.up_scales, call.up_global_scale, call.b_up)


def down_of(call: MLPCall | DownCall | GateUpBackwardCall) -> Matrix:
    return Matrix(call.w_down, call.down_scales, call.down_global_scale, call.b_down)


def gate_up_call(call: MLPCall, x: Tensor, want_saved: bool) -> GateUpCall:
    return GateUpCall(x, *call[1:10], want_saved)  # type: ignore[call-arg]


def saved_rows(call: MLPCall) -> list[slice]:
    """Return the rows of each pair of gate and up values that the forward pass saves."""
    rows = math.prod(call.x.shape[:-1])
    return chunks.halves(rows, call.x.shape[-1]) if call.saved_parts > 1 else [slice(0, rows)] * call.saved_parts


def parts_of(call: MLPCall, alone: bool) -> list[slice]:
    """Return the rows that a pass takes at a time. `alone` is as in `chunks.default_rows`."""
    rows = math.prod(call.x.shape[:-1])
    return saved_rows(call) or chunks.split(rows, call.chunk_rows or chunks.default_rows(rows, len(call.w_gate), alone))


def mlp_results(call: MLPCall) -> list[Tensor]:
    x, width = call.x, call.w_gate.shape[0]
    saved = [x.new_empty((part.stop - part.start, width)) for part in saved_rows(call) for _ in range(2)]
    return [x.new_empty((*x.shape[:-1], call.w_down.shape[0])), *saved]


def gate_up_results(call: GateUpCall) -> dict[str, Tensor]:
    leading, width = call.x.shape[:-1], call.w_gate.shape[0]
    saved = {name: call.x.new_empty((math.prod(leading), width)) for name in ("gate", "up") if call.want_saved}
    return {"result": call.x.new_empty((*leading, width))} | saved


def down_results(call: DownCall) -> dict[str, Tensor]:
    return {"result": call.x.new_empty((*call.x.shape[:-1], call.w_down.shape[0]))}


def backward_results(call: GateUpBackwardCall) -> dict[str, Tensor]:
    names = ("dgate", "dup", "result") if call.want_intermediate else ("dgate", "dup")
    return {name: call.gate.new_empty(call.gate.shape) for name in names}


class GemvCall(NamedTuple):
    """A decoding step's linear layer, with the norm before it and the residual after it."""

    x: Tensor
    norm: Tensor | None
    eps: float
    eps_outside: bool
    residual: Tensor | None
    activation: int  # of the first matrix's result, which then multiplies the second's; or UNGATED
    weight0: Tensor
    scales0: Tensor | None
    global_scale0: Tensor | None
    bias0: Tensor | None
    weight1: Tensor | None = None
    scales1: Tensor | None = None
    global_scale1: Tensor | None = None
    bias1: Tensor | None = None
    weight2: Tensor | None = None
    scales2: Tensor | None = None
    global_scale2: Tensor | None = None
    bias2: Tensor | None = None
    want_normed: bool = False  # as a second result: what the matrices multiply


def matrices_of(call: GemvCall) -> list[Matrix]:
    size, fields = len(Matrix._fields), call[GemvCall._fields.index("weight0") :]
    groups: list[Any] = [fields[i * size : (i + 1) * size] for i in range(GEMV_MATRICES)]
    return [Matrix(*group) for group in groups if group[0] is not None]


def element_of(call: GemvCall) -> torch.dtype:
    """Return the dtype that is multiplied. A float32 residual stream is rounded to its norm's first, as in Mamba."""
    return call.x.dtype if call.norm is None else call.norm.dtype


def gemv_results(call: GemvCall) -> dict[str, Tensor]:
    sizes = [len(matrix.weight) for matrix in matrices_of(call)]
    shape = (len(call.x), sum(sizes) if call.activation == UNGATED else sizes[0])
    y = call.x.new_empty(shape, dtype=element_of(call) if call.residual is None else call.residual.dtype)
    return {"y": y} | ({"normed": call.x.new_empty(call.x.shape, dtype=element_of(call))} if call.want_normed else {})
