"""The family's operations in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ridgeline.mlp import calls, chunks, products
from ridgeline.mlp.calls import ACTIVATIONS, GradientCall, HiddenCall, Matrix, MLPCall
from ridgeline.nvfp4 import portable as nvfp4
from ridgeline.nvfp4.calls import LinearCall
from ridgeline.runtime import autograd
from ridgeline.runtime.layouts import flat_rows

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
    return functional.linear(x, matrix.weight, None if matrix.bias is None else matrix.bias.to(x.dtype))


def hidden(call: HiddenCall) -> list[Tensor]:
    activate, gate, up = FUNCTIONS[ACTIVATIONS[call.activation]], calls.gate_of(call), calls.up_of(call)
    if not call.want_kept:
        return [activate(_linear(call.x, gate)) * _linear(call.x, up)]
    kept = [_linear(call.x, gate), _linear(call.x, up)]
    return [activate(kept[0]) * kept[1], *map(flat_rows, kept)]


def gradient(call: GradientCall) -> list[Tensor]:
    activate = FUNCTIONS[ACTIVATIONS[call.activation]]
    dhidden = products.pull_back(call.x, calls.down_of(call), call.gate.new_empty(call.gate.shape))
    found = autograd.pull_back(lambda gate, up: [activate(gate) * up], [call.gate, call.up], [dhidden])
    return [*found, activate(call.gate) * call.up] if call.want_hidden else list(found)


def mlp(call: MLPCall) -> list[Tensor]:
    x, outputs, kept = flat_rows(call.x), [], []
    most = call.chunk_rows or chunks.default_rows(len(x), len(call.w_gate), alone=False)
    for part in calls.kept_rows(call) or chunks.split(len(x), most):
        values, *pair = hidden(calls.hidden_call(call, x[part], call.kept_parts > 0))
        outputs.append(_linear(values, calls.down_of(call)))
        kept += pair
        del values
    y = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return [y.reshape(*call.x.shape[:-1], len(call.w_down)), *kept]
