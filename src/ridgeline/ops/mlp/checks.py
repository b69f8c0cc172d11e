"""Check the family's calls."""

from __future__ import annotations

from torch import Tensor

from ridgeline.ops.mlp import calls
from ridgeline.ops.mlp.calls import ACTIVATIONS, Matrix, MLPCall
from ridgeline.ops.nvfp4.checks import packed
from ridgeline.runtime import checks


def activation_code(activation: str) -> int:
    if not isinstance(activation, str):
        raise TypeError(f"activation must be one of the names {ACTIVATIONS}, got {type(activation).__name__}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, expected one of {ACTIVATIONS}")
    return ACTIVATIONS.index(activation)


def _matrix(layer: str, matrix: Matrix, x: Tensor, outputs: int | None, inputs: int, axes: str) -> int:
    """Check a layer, and return its outputs."""
    name = f"w_{layer}"
    shape = tuple(checks.require_beside(name, matrix.weight, x).shape)
    if matrix.scales is not None:  # Dynamo in PyTorch 2.7 cannot read a named tuple's properties
        packed(matrix.weight, matrix.scales, matrix.global_scale, x)
        shape = (*shape[:-1], 2 * shape[-1])
    elif matrix.global_scale is not None:
        checks.optional(f"{name}'s scales", matrix.global_scale, x, shape[:1], "(outputs,)")
    elif matrix.weight.dtype != x.dtype:
        raise TypeError(f"{name} has dtype {matrix.weight.dtype}, expected {x.dtype} like the input, or an NVFP4Tensor")
    if len(shape) != 2 or shape[1] != inputs or (outputs is not None and shape[0] != outputs):
        expected = f"({'any' if outputs is None else outputs}, {inputs})"
        raise ValueError(f"{name} has shape {shape}, expected {axes} = {expected}")
    checks.optional(f"b_{layer}", matrix.bias, x, shape[:1], f"(rows of {name},)")
    return shape[0]


def mlp(call: MLPCall) -> None:
    x = call.x
    checks.rows_of("x", x, "hidden")
    width = _matrix("gate", calls.gate_of(call), x, None, x.shape[-1], "(intermediate, hidden)")
    _matrix("up", calls.up_of(call), x, width, x.shape[-1], "(intermediate, hidden)")
    _matrix("down", calls.down_of(call), x, None, width, "(outputs, intermediate)")


def gemv(call: calls.GemvCall) -> None:
    checks.leader("x", call.x, "rows", "inputs")
    checks.optional("norm", call.norm, call.x, call.x.shape[1:], "(inputs,)")
    if call.want_normed and call.norm is None:
        raise ValueError("want_normed needs a norm")
    element, outputs = call.x.new_empty(0, dtype=calls.element_of(call)), None
    for i, matrix in enumerate(matrices := calls.matrices_of(call)):
        found = _matrix(str(i), matrix, element, outputs, call.x.shape[1], "(outputs, inputs)")
        outputs = None if call.activation == calls.UNGATED else found
    if call.activation != calls.UNGATED and len(matrices) != 2:
        raise ValueError(f"an activation needs two matrices, gate and up, got {len(matrices)}")
    checks.optional("residual", call.residual, element, calls.gemv_results(call)["y"].shape, "(rows, outputs)")


def linear(call: calls.DownCall) -> None:
    checks.rows_of("x", call.x, "inputs")
    _matrix("down", calls.down_of(call), call.x, None, call.x.shape[-1], "(outputs, inputs)")
