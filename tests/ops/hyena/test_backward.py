"""The backward kernels against the gradients of the float64 reference."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline.bench.baselines import both_passes
from ridgeline.ops.hyena import backward_routes, reference
from ridgeline.ops.hyena.backward_routes import BackwardRoute, Shape
from ridgeline.ops.hyena.calls import BlockCall
from ridgeline.ops.hyena.operations import BLOCK
from ridgeline.ops.hyena.routes import Features
from ridgeline.runtime import device as devices
from ridgeline.runtime import dispatch
from tests.common import (
    DTYPES,
    ELEMENTS,
    GPUS,
    LAYOUTS,
    assert_accurate,
    assert_gradients,
    forget_plans,
    skip_if_emulated,
)
from tests.ops.hyena.common import Filter, check_gradients, make_mixer, mixer_reference, streams, views

kinds = pytest.mark.parametrize("kind", ["fir7", "fir128", "modal16"])
layouts = pytest.mark.parametrize("layout", LAYOUTS)
EMULATED_IN_16_BITS = [
    ("fir128", "channel_last", torch.float16),
    ("fir7", "time_contiguous", torch.bfloat16),
    ("modal16", "time_contiguous", torch.bfloat16),
]
LENGTHS = st.lists(st.sampled_from([0, 1, 2, 5, 100, 255, 256, 257, 800]), min_size=1, max_size=5)


@pytest.fixture
def ctas(monkeypatch):
    """Returns a function that makes every route share its steps among that many CTAs."""
    choose = backward_routes.choose

    def force(count):
        def divided(gpu, features, channel_last, shape):
            route = choose(gpu, features, channel_last, shape)
            return route and backward_routes.divided(route, features.modal, shape, count)

        monkeypatch.setattr(backward_routes, "choose", divided)
        forget_plans()

    return force


def check_mixer(mixer, z):
    assert_gradients(lambda: [mixer(z)], lambda dtype: [mixer_reference(mixer, z, dtype)], [z, *mixer.parameters()])


@kinds
@layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accuracy_through_both_states(device, kind, layout, dtype):
    if dtype != torch.float32 and (kind, layout, dtype) not in EMULATED_IN_16_BITS:
        skip_if_emulated(device)
    inner, inputs = Filter.make(kind, 20, 10, device), streams((2, 20, 601), device, dtype, layout)
    gradients = check_gradients(inner, inputs, inner.state(2, dtype))
    if not devices.why_no_kernels(device):
        assert [gradient.stride() for gradient in gradients[:3]] == [x.stride() for x in inputs]


@kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_accuracy_of_the_block(device, kind, dtype):
    # Slow modes have nearly one gradient, so over a few groups the largest error would be luck.
    channels = 1000 if device.type == "cuda" else 40
    mixer = make_mixer(kind, channels, device, dtype, groups=channels if kind == "modal16" else 8)
    check_mixer(mixer, torch.randn(2, 700, 3 * channels).to(device, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(64, 600), st.sampled_from([64, 128])),
    taps=st.integers(1, 7),
    skip=st.booleans(),
    offset=st.sampled_from([0, 1, 8]),
)
def test_the_short_block(kernel_device, monkeypatch, dtype, sizes, taps, skip, offset):
    torch.manual_seed(0)
    monkeypatch.delattr(backward_routes, "choose", raising=False)  # the general kernel's
    batch, length, channels = sizes
    mixer = make_mixer(f"fir{taps}", channels, kernel_device, dtype, groups=channels // 2, skip=skip)
    padded = torch.full((batch, length + 1, 3 * channels + 8), math.nan, device=kernel_device, dtype=dtype)
    check_mixer(mixer, padded[:, 1:, offset : offset + 3 * channels].normal_())


@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 7, 8, 9, 17, 63, 64, 65, 200]), max_size=8),
    place=st.integers(0, 8),
    taps=st.integers(1, 7),
)
def test_the_short_block_on_packed_sequences(kernel_device, monkeypatch, lengths, place, taps):
    torch.manual_seed(0)
    monkeypatch.delattr(backward_routes, "choose", raising=False)
    lengths = [*lengths[:place], 70, *lengths[place:]]  # or the row may be too short for this kernel
    mixer = make_mixer(f"fir{taps}", 64, kernel_device, torch.bfloat16, groups=32)
    z = torch.randn(1, sum(lengths), 192).to(kernel_device, torch.bfloat16)
    bounds = torch.tensor([0, *lengths]).cumsum(0).to(kernel_device)

    def exact(dtype):
        return [mixer_reference(mixer, z, dtype, lengths)]

    assert_gradients(lambda: [mixer(z, cu_seqlens=bounds)], exact, [z, *mixer.parameters()])


@pytest.mark.parametrize("spoilt", ["z", "dy"])
def test_the_short_block_keeps_nan_in_its_sequence(kernel_device, monkeypatch, spoilt):
    monkeypatch.delattr(backward_routes, "choose")
    mixer = make_mixer("fir7", 64, kernel_device, torch.bfloat16)
    run = partial(mixer, cu_seqlens=torch.tensor([0, 21, 37, 90], device=kernel_device))
    z, dy = (torch.randn(1, 90, width).to(kernel_device, torch.bfloat16) for width in (192, 64))
    (expected,) = both_passes(run, [z], dy)
    {"z": z, "dy": dy}[spoilt][:, 21:37] = math.nan
    (found,) = both_passes(run, [z], dy)
    assert found[:, 21:37].isnan().all()
    assert torch.equal(found[:, :21], expected[:, :21])
    assert torch.equal(found[:, 37:], expected[:, 37:])


def test_the_short_block_with_vortex_s_orders(kernel_device, monkeypatch):
    """x1 comes before x2, and the last tap is the current token."""
    monkeypatch.delattr(backward_routes, "choose")
    z, short, taps = (
        torch.randn(shape).to(kernel_device, torch.bfloat16) for shape in ((1, 99, 192), (192, 3), (4, 7))
    )
    call, swap = BlockCall(z, short, None, taps, None, None, 64, True, flipped=True, reverse=True), torch.arange(192)
    swap = swap.view(64, 3)[:, [1, 0, 2]].flatten()
    assert_gradients(
        lambda: BLOCK(call, dispatch.unchecked),
        lambda dtype: [reference.block(z[..., swap], short[swap], None, taps.flip(1), None, None, dtype)],
        [z, short, taps],
    )


@pytest.mark.parametrize("kind", ["fir1", "fir17", "fir129", "fir257", "fir300", "modal1", "modal17", "modal64"])
def test_filter_sizes(kernel_device, kind):
    inner = Filter.make(kind, 4, 2, kernel_device)
    check_gradients(inner, streams((1, 4, 700), kernel_device), inner.state(1))


@pytest.mark.gpu
@layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [*(f"fir{k}" for k in (18, 33, 65, 129, 255, 257)), "modal17", "modal33", "modal64"])
def test_every_compiled_size(kind, layout, dtype):
    inner = Filter.make(kind, 24, 12, "cuda")
    check_gradients(inner, streams((2, 24, 1500), "cuda", dtype, layout), inner.state(2, dtype))
    if layout == "channel_last":
        check_mixer(
            make_mixer(kind, 24, "cuda", dtype, groups=12), torch.randn(2, 1500, 72, device="cuda", dtype=dtype)
        )


@kinds
@layouts
@given(lengths=LENGTHS, count=st.sampled_from([1, 2, 3, 50]), has_state=st.booleans())
def test_packed_sequences_among_any_ctas(kernel_device, ctas, kind, layout, lengths, count, has_state):
    torch.manual_seed(0)
    ctas(count)
    inner = Filter.make(kind, 2, 2, kernel_device)
    inputs = streams((1, 2, sum(lengths)), kernel_device, layout=layout)
    check_gradients(inner, inputs, inner.state(len(lengths)) if has_state else None, lengths)


@pytest.mark.parametrize("kind", ["fir7", "modal16"])
@given(data=st.data())
def test_any_shape_strides_and_mask(kernel_device, ctas, kind, data):
    torch.manual_seed(0)
    ctas(data.draw(st.sampled_from([1, 2, 5])))
    batch, groups, channels_per_group = (data.draw(st.integers(1, n)) for n in (3, 2, 3))
    shape = (batch, groups * channels_per_group, data.draw(st.integers(1, 700)))
    inner, inputs = (
        Filter.make(kind, shape[1], groups, kernel_device),
        [data.draw(views(shape, kernel_device)) for _ in range(3)],
    )
    mask = torch.rand(batch, shape[2]).to(kernel_device) > 0.2 if data.draw(st.booleans()) else None
    if mask is not None:
        for x in inputs:
            x.masked_fill_(~mask[:, None], math.nan)
    check_gradients(inner, inputs, data.draw(st.none() | views(inner.state(batch).shape, kernel_device)), mask=mask)


BLOCKS = {
    "evo2-fir": ("fir128", {}),
    "evo2-modal": ("modal16", {}),
    "options-fir": ("fir7", {"short_taps": 4, "short_bias": True, "interleaved": False}),
    "options-modal": ("modal16", {"short_taps": 2, "short_bias": True, "interleaved": False, "skip": False}),
    "unfused": ("fir7", {"short_taps": 6}),
}


@pytest.mark.parametrize("name", BLOCKS)
@given(lengths=LENGTHS, count=st.sampled_from([1, 3, 50]), has_state=st.booleans(), channels=st.sampled_from([3, 4]))
def test_packed_blocks_with_states(kernel_device, ctas, name, lengths, count, has_state, channels):
    """The PyTorch fallback in float64 stands for the reference, which has no block with states."""
    torch.manual_seed(0)
    ctas(count)
    kind, options = BLOCKS[name]
    mixer = make_mixer(kind, channels, kernel_device, **options)
    z, bounds = torch.randn(1, sum(lengths), 3 * channels).to(kernel_device), torch.tensor([0, *lengths]).cumsum(0)
    states = [torch.randn_like(part) for part in mixer.zero_state(len(lengths))] if has_state else []
    mask = torch.rand(z.shape[:2]).to(kernel_device) > 0.2 if name.startswith("options") else None

    def run(dtype=torch.float32):
        keywords = {"initial_state": [s.to(dtype) for s in states] or None, "cu_seqlens": bounds.to(kernel_device)}
        weights = {name: weight.to(dtype) for name, weight in mixer.named_parameters()}
        keywords |= {"return_final_state": True, "padding_mask": mask}
        y, final = torch.func.functional_call(mixer, weights, z.to(dtype), keywords)
        return [y, *final]

    def exact(_):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dispatch, "report_fallback", lambda *_: None)
            return run(torch.float64)

    assert_gradients(run, exact, [z, *mixer.parameters(), *states])


@kinds
@pytest.mark.parametrize("form", ["time_contiguous", "block"])
def test_not_even_nan_crosses_a_boundary(kernel_device, kind, form):
    inner, mixer = Filter.make(kind, 4, 2, kernel_device), make_mixer(kind, 4, kernel_device)

    def run(x, **options):
        return inner(*x.chunk(3, 1), **options) if form == "time_contiguous" else mixer(x.mT.contiguous(), **options).mT

    bounds = torch.tensor([0, 300, 300, 301, 310, 400, 700], device=kernel_device)
    x, dy = (torch.full((1, rows, 700), math.nan, device=kernel_device) for rows in (12, 4))
    parts = (slice(300, 301), slice(310, 400))
    for part in parts:
        x[..., part].normal_(), dy[..., part].normal_()
    (dx,) = both_passes(partial(run, cu_seqlens=bounds), [x], dy)
    for part in parts:
        assert_accurate(dx[..., part], both_passes(run, [x[..., part]], dy[..., part])[0].double())


@pytest.mark.parametrize("kind", ["fir7", "modal16"])
def test_only_the_final_state_has_a_gradient(device, kind):
    inner, inputs = Filter.make(kind, 4, 2, device), streams((2, 4, 4), device)
    state = inner.state(2)
    assert_gradients(
        lambda: inner(*inputs, initial_state=state, return_final_state=True)[1:],
        lambda dtype: inner.reference(*inputs, state, dtype)[1:],
        [*inputs, *inner.weights, state],
    )


@pytest.mark.parametrize("kind", ["fir7", "modal16"])
def test_the_time_contiguous_kernel_takes_a_block_that_no_channel_tile_fits(kernel_device, monkeypatch, kind):
    monkeypatch.setattr(
        backward_routes,
        "kernel_routes",
        lambda _, __, blocks, ___: [BackwardRoute("time_contiguous", blocks, stages=3)],
    )
    check_mixer(make_mixer(kind, 5, kernel_device), torch.randn(2, 600, 15).to(kernel_device))


@pytest.mark.gpu
@kinds
@layouts
def test_a_million_steps_repeat_bit_for_bit(kind, layout):
    inner, inputs = Filter.make(kind, 8, 4, "cuda"), streams((1, 8, 1000003), "cuda", layout=layout)
    state = inner.state(1)
    torch.manual_seed(1)
    first = check_gradients(inner, inputs, state)
    torch.manual_seed(1)
    assert all(map(torch.equal, first, check_gradients(inner, inputs, state)))


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize(("modal", "size"), [(False, 7), (False, 128), (True, 16), (True, 64)])
def test_routes_fit_the_gpu_and_cover_every_step(gpu, element, channel_last, modal, size):
    features = Features(element, modal, short_taps=3 * channel_last)
    for length in range(1, 200000, 19999):
        for batch, channels in ((1, 4096), (3, 1920), (1, 7), (65536, 2)):
            route = backward_routes.choose(gpu, features, channel_last, Shape(batch, channels, length, size))
            assert (route.ctas - 1) * route.steps < batch * length <= route.ctas * route.steps
            assert backward_routes.shared_bytes(route, features) <= gpu.shared_bytes
