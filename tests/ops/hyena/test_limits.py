"""Sizes that overflow indices and grids, memory bounds, and stores that might stray."""

from functools import partial

import pytest
import torch

import ridgeline
from ridgeline.bench import timing
from ridgeline.bench.baselines import both_passes
from ridgeline.ops.hyena import reference
from ridgeline.runtime import checks
from tests.common import LAYOUTS, assert_accurate, sequence
from tests.ops.hyena.common import Filter, check_gradients, make_mixer, mixer_reference, streams

kinds = pytest.mark.parametrize("kind", ["fir7", "fir128", "modal16"])
layouts = pytest.mark.parametrize("layout", LAYOUTS)
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.mark.gpu
@layouts
def test_past_2_to_the_31_elements(large_gpu, layout):
    x = (
        torch.randn(1, 12288, 174763, **BF16)
        if layout == "time_contiguous"
        else torch.randn(1, 174763, 12288, **BF16).mT
    )
    last = x[:, -4:]
    for kind in ("fir7", "fir128", "modal16"):
        inner = Filter.make(kind, 12288, 3072, "cuda")
        alone = Filter(tuple(w[-1:] for w in inner.weights), inner.skip[-4:])
        expected = (alone.reference(last, last, last, dtype=dtype)[0] for dtype in (torch.float64, x.dtype))
        assert_accurate(inner(x, x, x)[:, -4:], *expected)
    h = torch.randn(3072, 1000, device="cuda")
    expected = (reference.fft_conv(last, h[-1:], dtype=dtype) for dtype in (torch.float64, x.dtype))
    assert_accurate(ridgeline.fft_conv(x, h)[:, -4:], *expected)


@pytest.mark.gpu
def test_a_block_past_2_to_the_31_elements(large_gpu):
    z, mixer = torch.randn(1, 174763, 12288, **BF16), make_mixer("modal16", 4096, "cuda", torch.bfloat16)
    alone = make_mixer("modal16", 4, "cuda", torch.bfloat16)
    alone.load_state_dict({name: value[-len(value) // 1024 :] for name, value in mixer.state_dict().items()})
    expected = (mixer_reference(alone, z[..., -12:], dtype) for dtype in (torch.float64, z.dtype))
    assert_accurate(mixer(z)[..., -4:], *expected)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [*LAYOUTS, "block"])
def test_gradients_past_2_to_the_31_elements(large_gpu, form):
    x = torch.randn(1, 12288, 174763, **BF16) if form == "time_contiguous" else torch.randn(1, 174763, 12288, **BF16).mT

    def gradient(x, kind):
        x, channels = x.detach().requires_grad_(), x.shape[1]
        if form == "block":
            mixer = make_mixer(kind, channels // 3, "cuda", torch.bfloat16, groups=1)
            for weight in mixer.parameters():
                weight.fill_(-0.25)
            y = mixer(x.mT)
        else:
            weights = [torch.full((1, 7), -0.25, device="cuda")] * (1 + (kind == "modal7"))
            y = Filter(weights, None)(x, x.detach(), x.detach())
        return torch.autograd.grad(y, x, y.detach())[0][:, -192:].clone()

    # 64 channels take the same kernel as all do.
    for kind in ("fir7", "modal7"):
        whole, alone = gradient(x, kind).double(), gradient(x[:, -192:], kind).double()
        assert (whole - alone).norm() < 1e-3 * alone.norm()


@pytest.mark.gpu
@kinds
@layouts
def test_training_needs_less_than_one_more_activation(kind, layout):
    inner, x = Filter.make(kind, 1024, 64, "cuda"), sequence((1, 1024, 8191), "cuda", torch.bfloat16, layout)
    mixer, z = make_mixer(kind, 1024, "cuda").requires_grad_(), torch.randn(1, 8191, 3072, **BF16)
    dy = torch.randn(1, 8191, 1024, **BF16)
    for call in (partial(both_passes, inner, [x, x, x], x), partial(both_passes, mixer, [z], dy)):
        assert timing.peak_bytes(call, x.device) <= 4.5 * x.nbytes  # the output and three gradients


@pytest.mark.parametrize("kind", ["fir7", "modal16"])
@layouts
@pytest.mark.parametrize("shape", [(1, 65536, 4), (65536, 2, 4)], ids=str)
def test_no_grid_limit(real_device, kind, layout, shape):
    inner, inputs = Filter.make(kind, shape[1], 2, real_device), streams(shape, real_device, layout=layout)
    inner.check(*inputs)
    if real_device.type == "cuda":
        check_gradients(inner, inputs)
    h = inner.weights[0]
    assert_accurate(ridgeline.fft_conv(inputs[0], h), reference.fft_conv(inputs[0], h))


@pytest.mark.gpu
@kinds
@layouts
def test_peak_memory_is_the_output(kind, layout):
    inner, x = Filter.make(kind, 1024, 64, "cuda"), sequence((1, 1024, 8191), "cuda", torch.bfloat16, layout)
    mixer, z = make_mixer(kind, 1024, "cuda"), torch.randn(1, 8191, 3072, **BF16)
    for call in (lambda: inner(x, x, x, return_final_state=True), lambda: mixer(z, return_final_state=True)):
        assert timing.peak_bytes(call, x.device) <= 1.25 * x.nbytes


@kinds
@layouts
@pytest.mark.parametrize("length", [1, 3, 255, 4099])
def test_stores_stay_inside_their_buffers(kernel_device, guard_bands, kind, layout, length):
    inner = Filter.make(kind, 5, 1, kernel_device)
    inputs = streams((1, 5, length), kernel_device, layout=layout)
    inner.check(*inputs, inner.state(1))
    check_gradients(inner, inputs, inner.state(1))
    mixer, z = make_mixer(kind, 5, kernel_device), torch.randn(1, length, 15).to(kernel_device)
    assert_accurate(mixer(z, return_final_state=True)[0], mixer_reference(mixer, z))


@kinds
@layouts
def test_bad_boundaries_are_clamped(kernel_device, guard_bands, monkeypatch, kind, layout):
    monkeypatch.setattr(checks, "sequences", lambda bounds, *_: len(bounds) - 1)  # as on a GPU, where none is read
    inner, inputs = Filter.make(kind, 4, 2, kernel_device), streams((1, 4, 300), kernel_device, layout=layout)
    wild, tame = (torch.tensor(b, device=kernel_device) for b in ([7, -99, 100, 2**40, 5], [0, 0, 100, 300, 300]))
    assert torch.equal(inner(*inputs, cu_seqlens=wild), inner(*inputs, cu_seqlens=tame))
    found, expected = (both_passes(partial(inner, cu_seqlens=bounds), inputs, inputs[0]) for bounds in (wild, tame))
    assert all(map(torch.equal, found, expected))
    backwards = torch.tensor(
        [0, 280, 3, 200, 100, 300], device=kernel_device
    )  # any values will do, inside the channel tiles
    both_passes(partial(inner, cu_seqlens=backwards), inputs, inputs[0])
