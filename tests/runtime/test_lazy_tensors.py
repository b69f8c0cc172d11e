"""Tensors whose memory does not hold their values: negated views, autograd's zeros, and batches of gradients."""

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from tests.common import assert_accurate

SEQUENCE, TAPS, MATRIX = (1, 8, 64), (8, 4), (64, 64)
WEIGHT = nvfp4.quantize(torch.randn(MATRIX, generator=torch.Generator().manual_seed(0)))
CALLS = {
    "hyena_fir": (ridgeline.hyena_fir, [SEQUENCE] * 3 + [TAPS]),
    "causal_conv1d": (ridgeline.causal_conv1d, [SEQUENCE, TAPS]),
    "selective_scan": (
        lambda u, B: ridgeline.selective_scan(u, u.abs(), -u.new_ones(8, 16), B, B),
        [SEQUENCE, (1, 16, 64)],
    ),
    "gated_mlp": (ridgeline.gated_mlp, [SEQUENCE] + [MATRIX] * 3),
    "nvfp4.linear": (lambda x: nvfp4.linear(x, WEIGHT.to(x.device)), [SEQUENCE]),
    "hadamard": (ridgeline.hadamard, [SEQUENCE]),
}


@pytest.fixture(params=CALLS)
def call(request, device):
    function, shapes = CALLS[request.param]
    return function, [torch.randn(shape, device=device) for shape in shapes]


def negated(x):
    """The same values and strides over memory of the other sign, as `z.conj().imag` has it."""
    return torch._neg_view(-x)


def test_negated_inputs(call):
    function, inputs = call
    for _ in range(3):  # so that a plan and its shortcut are there to be mistaken
        expected = function(*inputs)
    for i, x in enumerate(inputs):
        assert_accurate(function(*inputs[:i], negated(x), *inputs[i + 1 :]), expected.double())


def test_negated_gradients(call):
    function, inputs = call
    leaves, dy = [x.requires_grad_() for x in inputs], torch.randn_like(inputs[0])
    expected = torch.autograd.grad(function(*leaves), leaves, dy)
    for given, gradient in ((leaves, negated(dy)), (map(negated, leaves), dy)):
        for found, exact in zip(torch.autograd.grad(function(*given), leaves, gradient), expected, strict=True):
            assert_accurate(found, exact.double())


def test_a_negated_state_is_updated(device):
    x, weight = torch.tensor([[4.0]], device=device), torch.ones(1, 4, device=device)
    state = negated(torch.tensor([[[1.0, 2, 3]]], device=device))
    assert ridgeline.causal_conv1d_step(x, weight, state=state).item() == 10
    assert state.flatten().tolist() == [2, 3, 4]


def test_a_gradient_of_zeros_without_memory(call):
    """That of `sgn` is one, and its address is null."""
    function, inputs = call
    leaves = [x.requires_grad_() for x in inputs]
    for _ in range(3):
        torch.autograd.grad(function(*leaves), leaves, torch.randn_like(inputs[0]))
    assert not any(gradient.any() for gradient in torch.autograd.grad(function(*leaves).sgn().sum(), leaves))


def test_a_vectorised_jacobian(call, allow_fallback):
    function, inputs = call
    found, expected = (
        torch.autograd.functional.jacobian(lambda *x: function(*x)[0, -1, -3:], tuple(inputs), vectorize=vectorize)
        for vectorize in (True, False)
    )
    for each, exact in zip(found, expected, strict=True):
        assert_accurate(each, exact.double())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_refused():
    with pytest.raises(TypeError, match="x is a nested tensor"):
        ridgeline.hadamard(torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)]))
