"""The family's operations in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from ridgeline.mlp import calls, products
from ridgeline.mlp.calls import ACTIVATIONS, GradientCall, HiddenCall, Matrix, MLPCall
from ridgeline.nvfp4 import portable as nvfp4
from ridgeline.nvfp4.calls import LinearCall
from ridgeline.runtime import autograd
from ridgeline.runtime.dispatch import is_transformed
from ridgeline.runtime.layouts import flat_rows

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
    "relu2": lambda gate: gate.relu().square(),
    "identity": lambda gate: gate,
}


def _linear(x: Tensor, matrix: Matrix) -> Tensor:
    """Autograd would forbid changing the result in place if it were a view, as `linear` gives with a bias."""
    if matrix.is_packed:
        return nvfp4.linear(LinearCall(x, *matrix))[0].clone(memory_format=torch.contiguous_format)
    if matrix.bias is None:
        return functional.linear(x, matrix.weight).contiguous()
    y = functional.linear(x, matrix.weight, matrix.bias.to(x.dtype))
    return y if x.dim() == 2 else y.clone(memory_format=torch.contiguous_format)


def hidden(call: HiddenCall) -> list[Tensor]:
    activate, gate, up = FUNCTIONS[ACTIVATIONS[call.activation]], calls.gate_of(call), calls.up_of(call)
    if call.want_kept:
        kept = [_linear(flat_rows(call.x), matrix) for matrix in (gate, up)]
        return [(activate(kept[0]) * kept[1]).view(*call.x.shape[:-1], len(gate.weight)), *kept]
    activated = activate(_linear(call.x, gate))
    if activated.requires_grad or is_transformed():
        return [activated * _linear(call.x, up)]
    return [activated.mul_(_linear(call.x, up))]


def gradient(call: GradientCall) -> list[Tensor]:
    activate, activated = FUNCTIONS[ACTIVATIONS[call.activation]], []

    def remembering(gate: Tensor) -> list[Tensor]:
        activated.append(activate(gate))
        return activated

    dhidden = products.pull_back(call.x, calls.down_of(call), call.gate.new_empty(call.gate.shape))
    (dgate,) = autograd.pull_back(remembering, [call.gate], [dhidden * call.up])
    results = [dgate, dhidden.mul_(activated[0])]
    return [*results, activated[0] * call.up] if call.want_hidden else results


def _rows(call: MLPCall, x: Tensor) -> list[Tensor]:
    values, *kept = hidden(calls.hidden_call(call, x, call.kept_parts > 0))
    return [_linear(values, calls.down_of(call)), *kept]


def mlp(call: MLPCall) -> list[Tensor]:
    parts = calls.parts_of(call, alone=False)
    if len(parts) == 1:
        return _rows(call, call.x)
    x = flat_rows(call.x)
    found = [_rows(call, x[part]) for part in parts]
    y = torch.cat([each.pop(0) for each in found]).view(*call.x.shape[:-1], len(call.w_down))
    return [y.clone(), *chain.from_iterable(found)]
