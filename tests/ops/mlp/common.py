"""Inputs and comparisons for the gated MLP's tests."""

import torch

import ridgeline
from ridgeline.nvfp4 import NVFP4Tensor
from ridgeline.ops.mlp import reference
from tests.common import assert_accurate
from tests.ops.nvfp4.common import exact

ACTIVATIONS = list(reference.ACTIVATIONS)
NAMES = ("x", "w_gate", "w_up", "w_down", "b_gate", "b_up", "b_down")


def operands(rows, hidden, width, device, dtype=torch.float32, bias=False, outputs=None):
    """Return the arguments by name. `rows` is a number or a leading shape."""
    leading, outputs = rows if isinstance(rows, tuple) else (rows,), hidden if outputs is None else outputs
    shapes = [(width, hidden), (width, hidden), (outputs, width)]
    values = [torch.randn(*leading, hidden), *(torch.randn(n, k) / max(k, 1) ** 0.5 for n, k in shapes)]
    values += [torch.randn(n) for n, _ in shapes if bias]
    return {name: value.to(device, dtype) for name, value in zip(NAMES, values, strict=False)}


def plain(arguments, activation, dtype):
    x, *weights = (arguments[name] for name in NAMES[:4])
    weights = [exact(w) if isinstance(w, NVFP4Tensor) else w for w in weights]
    return reference.gated_mlp(x, weights, activation, [arguments.get(name) for name in NAMES[4:]], dtype)


@torch.no_grad()
def check_forward(arguments, activation="silu", **options):
    y, dtype = ridgeline.gated_mlp(**arguments, activation=activation, **options), arguments["x"].dtype
    assert y.dtype == dtype
    assert y.is_contiguous()
    assert_accurate(y, plain(arguments, activation, torch.float64), plain(arguments, activation, dtype))
    return y


def backward_call(function, arguments, dy, wanted=NAMES, dtype=None):
    """Return the result and its gradients by name."""
    leaves = {
        n: a.detach().to(dtype).requires_grad_() for n, a in arguments.items() if n in wanted and torch.is_tensor(a)
    }
    y = function(arguments | leaves)
    return {"y": y} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy.to(y.dtype)), strict=True))


def check_gradients(arguments, activation="silu", wanted=NAMES, dy=None, **options):
    x = arguments["x"]
    dy = torch.randn(*x.shape[:-1], arguments["w_down"].shape[0]).to(x) if dy is None else dy
    found = backward_call(lambda a: ridgeline.gated_mlp(**a, activation=activation, **options), arguments, dy, wanted)
    right = backward_call(lambda a: plain(a, activation, torch.float64), arguments, dy, wanted, torch.float64)
    usual = backward_call(lambda a: plain(a, activation, x.dtype), arguments, dy, wanted)
    for name, result in found.items():
        assert result.dtype == usual[name].dtype
        assert_accurate(result, right[name], usual[name], name)
    return found


def are_side_by_side(gate, up):
    return up.weight.data_ptr() == gate.weight.data_ptr() + gate.weight.nbytes
