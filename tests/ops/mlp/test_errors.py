"""Bad input names its cause."""

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from tests.ops.mlp.common import operands

CASES = [
    ({"x": [1.0]}, TypeError, "x must be a tensor, got list"),
    ({"x": torch.tensor(1.0)}, ValueError, r"x has shape \(\), expected \(..., hidden\)"),
    ({"x": torch.ones(2, 16, dtype=torch.int32)}, TypeError, "x has dtype torch.int32"),
    ({"x": torch.ones(2, 15)}, ValueError, r"w_gate has shape \(32, 16\), expected .* = \(any, 15\)"),
    ({"w_gate": None}, TypeError, "w_gate must be a tensor, got NoneType"),
    ({"w_gate": torch.ones(2, 32, 16)}, ValueError, r"w_gate has shape \(2, 32, 16\)"),
    ({"w_up": torch.ones(31, 16)}, ValueError, r"w_up has shape \(31, 16\), expected .* = \(32, 16\)"),
    ({"w_up": torch.ones(32, 16).half()}, TypeError, "w_up has dtype torch.float16, expected torch.float32"),
    ({"w_up": torch.ones(32, 16, device="meta")}, ValueError, "w_up is on meta, expected cpu"),
    ({"w_down": torch.ones(32, 16)}, ValueError, r"w_down has shape \(32, 16\), expected \(outputs, intermediate\)"),
    ({"w_down": nvfp4.quantize(torch.ones(16, 48))}, ValueError, r"w_down has shape \(16, 48\)"),
    ({"b_gate": torch.ones(16)}, ValueError, r"b_gate has shape \(16,\), expected \(rows of w_gate,\) = \(32,\)"),
    ({"b_down": 1.0}, TypeError, "b_down must be a tensor"),
    ({"activation": "swiglu"}, ValueError, "activation is 'swiglu', expected one of .*'gelu_tanh'"),
    ({"activation": torch.nn.SiLU()}, TypeError, "activation must be one of the names"),
    ({"chunk_rows": 0}, ValueError, "chunk_rows is 0, expected 1 or more"),
    ({"chunk_rows": 2.5}, TypeError, "chunk_rows must be an integer"),
]


@pytest.mark.parametrize(("change", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_arguments(change, error, message):
    arguments = operands(2, 16, 32, "cpu")
    ridgeline.gated_mlp(**arguments)  # a plan for the good call must not let the bad one through
    with pytest.raises(error, match=message):
        ridgeline.gated_mlp(**arguments | change)


@pytest.mark.parametrize(("arguments", "message"), [((0, 8), "hidden_size is 0"), ((8, 8, "tanh"), "activation is")])
def test_bad_modules(arguments, message):
    with pytest.raises(ValueError, match=message):
        ridgeline.nn.GatedMLP(*arguments)
