"""The family's operations in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from ridgeline.ops.mlp import calls, library_gemm
from ridgeline.ops.mlp.calls import ACTIVATIONS, GateUpBackwardCall, GateUpCall, Matrix, MLPCall
from ridgeline.ops.nvfp4 import portable as nvfp4
from ridgeline.ops.nvfp4.calls import LinearCall
from ridgeline.runtime import autograd
from ridgeline.runtime.layouts import flat_rows, with_leading_axes, working_dtype
from ridgeline.runtime.torch_private import is_transformed

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
    "relu2": lambda gate: gate.relu().square(),
    "identity": lambda gate: gate,
}


def _linear(x: Tensor, matrix: Matrix) -> Tensor:
    if matrix.is_packed:
        return nvfp4.linear(LinearCall(x, *matrix))[0]
    if matrix.bias is None:
        return functional.linear(x, matrix.weight).contiguous()
    return with_leading_axes(functional.linear(flat_rows(x), matrix.weight, matrix.bias.to(x.dtype)), x)


def gate_up(call: GateUpCall) -> list[Tensor]:
    activate, gate, up = FUNCTIONS[ACTIVATIONS[call.activation]], calls.gate_of(call), calls.up_of(call)
    if call.want_saved:
        saved = [_linear(flat_rows(call.x), matrix) for matrix in (gate, up)]
        return [with_leading_axes(activate(saved[0]) * saved[1], call.x), *saved]
    activated = activate(_linear(call.x, gate))
    if activated.requires_grad or is_transformed(call):
        return [activated * _linear(call.x, up)]
    return [activated.mul_(_linear(call.x, up))]


def gate_up_backward(call: GateUpBackwardCall) -> list[Tensor]:
    activate, activated = FUNCTIONS[ACTIVATIONS[call.activation]], []

    def remembering(gate: Tensor) -> list[Tensor]:
        activated.append(activate(gate))
        return activated

    dhidden = library_gemm.pull_back(call.x, calls.down_of(call), call.gate.new_empty(call.gate.shape))
    (dgate,) = autograd.pull_back(remembering, [call.gate], [dhidden * call.up])
    results = [dgate, dhidden.mul_(activated[0])]
    return [*results, activated[0] * call.up] if call.want_intermediate else results


def _rows(call: MLPCall, x: Tensor) -> list[Tensor]:
    values, *saved = gate_up(calls.gate_up_call(call, x, call.saved_parts > 0))
    return [_linear(values, calls.down_of(call)), *saved]


def mlp(call: MLPCall) -> list[Tensor]:
    parts = calls.parts_of(call, alone=False)
    if len(parts) == 1:
        return _rows(call, call.x)
    x = flat_rows(call.x)
    found = [_rows(call, x[part]) for part in parts]
    y = with_leading_axes(torch.cat([each.pop(0) for each in found]), call.x)
    return [y, *chain.from_iterable(found)]


def gemv(call: calls.GemvCall) -> list[Tensor]:
    x = call.x.to(calls.element_of(call))
    x = x.to(working_dtype(x))
    if call.norm is not None:
        mean_square = x.square().mean(-1, keepdim=True)
        root = mean_square.sqrt() + call.eps if call.eps_outside else (mean_square + call.eps).sqrt()
        x = x / root * call.norm
    matrices = [m if m.is_packed else m._replace(weight=m.weight.to(x.dtype)) for m in calls.matrices_of(call)]
    matrices = [m._replace(weight=m.weight * m.global_scale[:, None]) if m.format == "fp8" else m for m in matrices]
    parts = [_linear(x, matrix) for matrix in matrices]
    is_gated = call.activation != calls.UNGATED
    y = FUNCTIONS[ACTIVATIONS[call.activation]](parts[0]) * parts[1] if is_gated else torch.cat(parts, 1)
    y = y if call.residual is None else y + call.residual
    return [y, x] if call.want_normed else [y]  # which `Operation` rounds as it copies them
