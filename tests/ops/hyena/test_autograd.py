"""Gradients among autograd's machinery."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import ridgeline
from tests.common import assert_accurate
from tests.ops.hyena.common import Filter, make_mixer, mixer_reference, streams


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_a_stride_0_gradient(device):
    u, taps = (torch.ones(shape, device=device, requires_grad=True) for shape in ((1, 1, 4), (1, 3)))
    ridgeline.hyena_fir(u, torch.ones_like(u), torch.ones_like(u), taps).sum().backward()
    assert u.grad.flatten().tolist() == [3, 3, 2, 1]
    assert taps.grad.flatten().tolist() == [4, 3, 2]


@pytest.mark.parametrize("size", [3, 20, 520, "modal"])
@pytest.mark.parametrize("bounds", [None, [0, 1, 1, 36, 70]], ids=["plain", "packed"])
def test_gradcheck_of_filters(size, bounds):
    modal, sequences = size == "modal", 4 if bounds else 1
    function = ridgeline.hyena_modal if modal else ridgeline.hyena_fir
    weights = doubles((2, 3), (2, 3)) if modal else doubles((2, size))
    inputs = [*doubles(*[(1, 4, 70)] * 3), *weights, *doubles((4,), (sequences, 4, 3 if modal else size - 1))]
    if modal:
        inputs[4].data = -0.1 * inputs[4].data.abs()
    options = {"return_final_state": True, "cu_seqlens": bounds and torch.tensor(bounds)}

    def call(*arguments):
        return function(*arguments[:-1], initial_state=arguments[-1], **options)

    assert torch.autograd.gradcheck(call, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_gradcheck_of_fft_conv_and_modal_filter():
    def convolve(u, h, skip, gate):
        return ridgeline.fft_conv(u, h, skip, gate=gate)

    assert torch.autograd.gradcheck(convolve, doubles((2, 4, 9), (2, 12), (4,), (2, 4, 9)))
    assert torch.autograd.gradcheck(lambda r, p: ridgeline.modal_filter(r, -p.abs(), 11), doubles((2, 3), (2, 3)))


@pytest.mark.parametrize("kind", ["fir7", "modal3"])
def test_gradcheck_of_the_mixer(kind):
    mixer = make_mixer(kind, 4, "cpu", torch.float64, short_bias=True)
    names, values = zip(*mixer.named_parameters(), strict=True)

    def call(z, *weights):
        return torch.func.functional_call(mixer, dict(zip(names, weights, strict=True)), z)

    inputs = [*doubles((2, 40, 12)), *(value.clone().requires_grad_() for value in values)]
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("kind", ["fir7", "fir128", "modal16"])
def test_gradients_are_right_repeatable_and_survive_steps(device, kind):
    inner = Filter.make(kind, 8, 2, device)
    inputs = streams((2, 8, 200), device)
    leaves = [t.requires_grad_() for t in (*inputs, *inner.weights, inner.skip)]
    outer = torch.randn_like(inputs[0])

    def stepped():
        y, state = inner(*(x[..., :197] for x in inputs), return_final_state=True)
        return torch.cat(
            [y, *(inner.step(*(x[..., t] for x in inputs), state)[..., None] for t in (197, 198, 199))], -1
        )

    results = (inner.reference(*inputs)[0], inner(*inputs), checkpoint(inner, *inputs, use_reentrant=False), stepped())
    exact, *found = (torch.autograd.grad((y * outer).sum(), leaves) for y in results)
    assert all(map(torch.equal, found[0], found[1]))
    for gradients in found:
        for gradient, expected in zip(gradients, exact, strict=True):
            assert_accurate(gradient, expected.double())


def test_a_tangent_is_not_dropped_after_a_plain_call(device, allow_fallback):
    inner, (x1, x2, v) = Filter.make("fir7", 4, 2, device), streams((1, 4, 30), device)
    y = inner(x1, x2, v)
    with forward_ad.dual_level():
        assert_accurate(forward_ad.unpack_dual(inner(x1, forward_ad.make_dual(x2, x2), v)).tangent, y.double())
    assert inner(x1.requires_grad_(), x2, v).requires_grad


def test_a_step_invalidates_a_saved_state(device):
    inner = Filter.make("fir7", 4, 2, device)
    state, weight = inner.state(1), torch.ones((), device=device, requires_grad=True)
    loss = (state * weight).sum()
    inner.step(*(x[..., 0] for x in streams((1, 4, 1), device)), state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("kind", ["fir7", "modal16"])
def test_a_mixer_trains_through_steps_and_twice(device, kind):
    mixer, z = make_mixer(kind, 4, device).requires_grad_(), torch.randn(2, 400, 12).to(device).requires_grad_()
    y, state = mixer(z[:, :398], return_final_state=True)
    loss = torch.cat([y, *(mixer.step(z[:, t], state)[:, None] for t in (398, 399))], 1).square().sum()
    first, second = (torch.autograd.grad(loss, [z, *mixer.parameters()], retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    exact = torch.autograd.grad(mixer_reference(mixer, z).square().sum(), [z, *mixer.parameters()])
    for gradient, expected in zip(first, exact, strict=True):
        assert_accurate(gradient, expected.double())


def test_saved_tensors_may_move_between_the_passes(device):
    inner = Filter.make("modal16", 4, 2, device)
    base = torch.randn(3, 1, 4, 803).to(device).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous().clone(), lambda x: x):
        y = inner(*base[..., 3:])
    found, exact = (
        torch.autograd.grad(result.square().sum(), base)[0] for result in (y, inner.reference(*base[..., 3:])[0])
    )
    assert_accurate(found, exact.double())


def test_second_derivatives_fall_back_visibly(kernel_device, monkeypatch, recwarn):
    mixer, z = make_mixer("modal16", 4, kernel_device), torch.randn(1, 40, 12).to(kernel_device).requires_grad_()

    def second(function):
        (first,) = torch.autograd.grad(function(z).square().sum(), z, create_graph=True)
        return torch.autograd.grad(first.square().sum(), z)[0]

    with pytest.raises(ridgeline.FallbackError, match="second derivatives"):
        second(mixer)
    monkeypatch.delenv("RIDGELINE_STRICT")
    assert_accurate(second(mixer), second(lambda z: mixer_reference(mixer, z)).double())
