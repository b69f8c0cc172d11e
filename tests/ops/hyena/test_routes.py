"""Every route, forced, against the reference; and what the routing promises."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from ridgeline.ops.hyena import routes
from ridgeline.ops.hyena.calls import FilterCall
from ridgeline.ops.hyena.kernels import arguments, filters
from ridgeline.ops.hyena.routes import Features, Route, Shape
from ridgeline.runtime import device as devices
from tests.common import DTYPES, ELEMENTS, GPUS, assert_accurate, assert_gradients, forget_plans, skip_if_emulated
from tests.ops.hyena.common import Filter, make_mixer, mixer_reference, streams

H200 = GPUS[2]
CHOOSE, KERNEL_FOR = routes.choose, filters.kernel_for
BLOCKS = {"fir7": 2, "fir128": 9, "modal16": 1}
kinds = pytest.mark.parametrize("kind", BLOCKS)


@pytest.fixture
def force(monkeypatch, kernel_device):
    def force_route(route, features):
        if routes.shared_bytes(route, features) > devices.gpu(kernel_device).shared_bytes:
            pytest.skip("the GPU has too little shared memory for this route")
        monkeypatch.setattr(routes, "choose", lambda *_: route)

    return force_route


@kinds
@pytest.mark.parametrize("segments", [1, 2, 5, 20])
@pytest.mark.parametrize("layout", ["time_contiguous", "channel_last"])
def test_segments_with_states(kernel_device, force, kind, segments, layout):
    gpu, features = devices.gpu(kernel_device), Features("f32", kind == "modal16")
    rows, columns = (f(gpu, features, BLOCKS[kind]) for f in (routes.time_contiguous_route, routes.channel_last_routes))
    force(replace(rows if layout == "time_contiguous" else columns[-1], segments=segments), features)
    inner = Filter.make(kind, 5, 5, kernel_device)
    inner.check(*streams((2, 5, 2311), kernel_device, layout=layout), inner.state(2))


@kinds
@pytest.mark.parametrize(("warps", "warp_channels"), [(16, 2), (8, 4), (16, 1), (8, 2), (8, 1)])
@pytest.mark.parametrize("channels_per_group", [1, 15, 24])
def test_every_channel_tile(kernel_device, force, kind, warps, warp_channels, channels_per_group):
    if channels_per_group == 24:
        skip_if_emulated(kernel_device)
    route = Route("channel_last", BLOCKS[kind], warps, warp_channels, segments=1 + channels_per_group % 2)
    force(route, Features("bf16", kind == "modal16", short_taps=3))
    mixer = make_mixer(kind, 120, kernel_device, torch.bfloat16, groups=120 // channels_per_group)
    z = torch.randn(1, 1500, 360).to(kernel_device, torch.bfloat16)
    first, state = mixer(z[:, :1300], return_final_state=True)
    y = torch.cat([first, mixer(z[:, 1300:], initial_state=state)], 1)
    assert_accurate(y, mixer_reference(mixer, z), mixer_reference(mixer, z, torch.bfloat16))


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize(("modal", "size"), [(False, 7), (False, 128), (True, 16), (True, 64)])
def test_new_shapes_need_few_compilations_and_fit_the_gpu(gpu, element, channel_last, modal, size):
    features, compiled = Features(element, modal, short_taps=3 * channel_last), set()
    for length in range(2, 200000, 1999):
        for sequences, channels in ((1, 4096), (3, 1920), (1, 7), (65536, 2)):
            route = routes.choose(gpu, features, channel_last, Shape(sequences, channels, length, size))
            assert 0 < route.grid(sequences, channels) < 2**31
            assert routes.shared_bytes(route, features) <= gpu.shared_bytes
            compiled.add(replace(route, segments=1))
    assert len(compiled) <= (3 if channel_last else 1)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
@pytest.mark.parametrize("dtype", DTYPES)
def test_odd_widths_fit_the_gpu(monkeypatch, gpu, dtype):
    monkeypatch.setattr(devices, "gpu", lambda _: gpu)
    x = torch.empty(1, 1000, 4095, dtype=dtype, device="meta").mT
    for modal, size in ((False, 7), (False, 128), (True, 16), (True, 64)):
        weights = x.new_empty(1, size)
        call = FilterCall(x, x, x, weights, weights if modal else None)
        features = arguments.features_of(call)
        assert routes.shared_bytes(filters.route_of(call), features) <= gpu.shared_bytes
        assert features.shifted or (gpu, dtype) != (H200, torch.bfloat16)


def test_time_is_split_only_when_the_gpu_would_starve():
    features = Features("bf16", True)
    for channel_last in (False, True):
        assert routes.choose(H200, features, channel_last, Shape(1, 4096, 65536, 16)).segments == 1
        assert routes.choose(H200, features, channel_last, Shape(1, 64, 65536, 16)).segments > 8


@kinds
@pytest.mark.parametrize("form", ["time_contiguous", "block"])
@settings(max_examples=max(settings().max_examples // 2, 1))
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 5, 100, 254, 255, 256, 700]), min_size=1, max_size=7),
    cuts=st.integers(1, 3),
)
def test_varlen_equals_separate_calls(kernel_device, monkeypatch, kind, form, lengths, cuts):
    torch.manual_seed(0)
    monkeypatch.setattr(routes, "choose", lambda *a: replace(CHOOSE(*a), segments=1 if kind == "modal16" else cuts))
    forget_plans()
    inner, mixer = Filter.make(kind, 3, 3, kernel_device), make_mixer(kind, 3, kernel_device)
    x, bounds = torch.randn(1, 9, sum(lengths)).to(kernel_device), torch.tensor([0, *lengths]).cumsum(0)
    x[..., : lengths[0]] = math.nan
    if form == "time_contiguous":
        run, exact = (
            (lambda x, **options: inner(*x.chunk(3, 1), **options)),
            lambda x: inner.reference(*x.chunk(3, 1))[0],
        )
    else:
        run, exact = (
            (lambda x, **options: mixer(x.mT.contiguous(), **options).mT),
            lambda x: mixer_reference(mixer, x.mT).mT,
        )
    found = run(x, cu_seqlens=bounds.to(kernel_device))
    expected = torch.cat([exact(part) for part in x.split(lengths, 2)], 2)
    assert_accurate(found[..., lengths[0] :], expected[..., lengths[0] :])


@pytest.mark.parametrize("has_varlen", [False, True])
def test_packed_sequences_on_a_gpu_without_the_varlen_kernel(kernel_device, monkeypatch, has_varlen):
    """The GPU that can is the control: at an odd width, another rule would forbid it on any GPU."""
    gpu, chosen = devices.gpu(kernel_device), []
    if has_varlen and gpu.architecture >= routes.BLACKWELL:
        pytest.skip("this GPU cannot")
    monkeypatch.setattr(routes, "BLACKWELL", gpu.architecture + has_varlen)
    monkeypatch.setattr(filters, "kernel_for", lambda route, *rest: chosen.append(route) or KERNEL_FOR(route, *rest))
    forget_plans()
    mixer, z = make_mixer("fir128", 4, kernel_device), torch.randn(1, 601, 12).to(kernel_device)
    y = mixer(z, cu_seqlens=torch.tensor([0, 300, 300, 301, 601], device=kernel_device))
    assert [route.varlen for route in chosen] == [has_varlen]
    assert_accurate(y, torch.cat([mixer_reference(mixer, part) for part in z.split([300, 1, 300], 1)], 1))


@kinds
@pytest.mark.parametrize("form", ["time_contiguous", "channel_last", "block"])
@settings(max_examples=max(settings().max_examples // 6, 1))
@given(batch=st.integers(9, 20), length=st.sampled_from([2, 33, 256, 301, 312]))
def test_short_sequences_share_a_thread_block(kernel_device, monkeypatch, kind, form, batch, length):
    if kind == "fir128" or (kind, form) == ("modal16", "channel_last"):
        skip_if_emulated(kernel_device)
    torch.manual_seed(0)
    monkeypatch.setattr(routes, "_WARPS_PER_SM", 0)
    monkeypatch.setattr(routes, "_BATCHES", (8,))
    monkeypatch.setattr(filters, "_PACKED_WAVES", 0)
    monkeypatch.setattr(routes, "choose", lambda *a: replace(CHOOSE(*a), segments=1))  # as with enough channels
    forget_plans()
    chosen = []
    monkeypatch.setattr(filters, "kernel_for", lambda route, *rest: chosen.append(route) or KERNEL_FOR(route, *rest))
    if form == "block":
        channels = 4 if kind == "fir128" else 3  # at odd widths, so large a filter has no varlen kernel
        mixer, z = make_mixer(kind, channels, kernel_device), torch.randn(batch, length, 3 * channels).to(kernel_device)
        z[0] = math.nan
        y, exact = mixer(z), mixer_reference(mixer, z[1:])
    else:
        inner, x = Filter.make(kind, 3, 3, kernel_device), streams((batch, 3, length), kernel_device, layout=form)
        x[0][0] = math.nan
        y, exact = inner(*x), inner.reference(*(stream[1:] for stream in x))[0]
        assert y.stride() == x[0].stride()
    would_spill = (kind, form) == ("fir128", "block") and devices.gpu(kernel_device).architecture >= routes.BLACKWELL
    assert chosen[0].batch > 1 if form == "time_contiguous" else chosen[0].varlen != would_spill
    assert_accurate(y[1:], exact)


@pytest.mark.parametrize(("kind", "dtype"), [("fir7", torch.bfloat16), ("modal16", torch.float32)])
@pytest.mark.parametrize(("batch", "length"), [*product([8], [3, 255, 256, 257, 576]), (32, 3), (32, 257)])
@pytest.mark.parametrize("case", ["dense", "offsets", "masked"])
def test_batches_of_short_rows_at_any_alignment(kernel_device, monkeypatch, kind, dtype, batch, length, case):
    if (batch, case) == (32, "masked"):
        skip_if_emulated(kernel_device)
    assert batch in routes._BATCHES
    monkeypatch.setattr(routes, "_WARPS_PER_SM", 0)
    monkeypatch.setattr(routes, "_BATCHES", (batch,))
    inner, inputs = Filter.make(kind, 2, 2, kernel_device), streams((batch + 1, 2, length), kernel_device, dtype)
    if case == "offsets":
        inputs = [pad(x, (i, 5), value=math.nan)[..., i:-5] for i, x in enumerate(inputs)]
    mask = torch.rand(batch + 1, length).to(kernel_device) > 0.3 if case == "masked" else None

    def exact(dtype):
        return inner.reference(*(x if mask is None else x * mask[:, None] for x in inputs), dtype=dtype)[:1]

    assert filters.route_of(FilterCall(*inputs, *inner.weights)).batch == batch
    assert_accurate(inner(*inputs, padding_mask=mask), exact(torch.float64)[0], exact(dtype)[0])
    if inner.modal:  # whose checkpoints are found in batches too
        assert_gradients(lambda: [inner(*inputs, padding_mask=mask)], exact, inputs)


@settings(max_examples=max(settings().max_examples // 3, 1))
@given(channels=st.integers(8, 40), length=st.sampled_from([100, 255, 256, 257, 513]), data=st.data())
def test_shifted_rows_of_any_pitch_and_offset(kernel_device, channels, length, data):
    torch.manual_seed(0)
    channels |= 1
    margins = [data.draw(st.tuples(st.integers(0, 7), st.integers(0, 7))) for _ in range(3)]
    inputs = [
        pad(torch.randn(2, length, channels), margin, value=math.nan)
        .to(kernel_device, torch.bfloat16)
        .narrow(2, margin[0], channels)
        .mT
        for margin in margins
    ]
    inner = Filter.make("fir7", channels, 1, kernel_device)
    inner.check(*inputs, inner.state(2, torch.bfloat16))
    assert_gradients(lambda: [inner(*inputs)], lambda dtype: inner.reference(*inputs, dtype=dtype)[:1], inputs)


@pytest.mark.parametrize(("kind", "form"), [("fir7", "filter"), ("modal16", "block")])
def test_odd_widths_of_channel_last_rows(kernel_device, kind, form):
    if form == "block":
        mixer, z = (
            make_mixer(kind, 37, kernel_device, torch.bfloat16),
            torch.randn(2, 900, 111).to(kernel_device).bfloat16(),
        )
        leaves, run, exact = [z], lambda: [mixer(z)], lambda dtype: [mixer_reference(mixer, z, dtype)]
    else:
        inner, leaves = (
            Filter.make(kind, 37, 37, kernel_device),
            streams((2, 37, 900), kernel_device, torch.bfloat16, "channel_last"),
        )
        run, exact = lambda: [inner(*leaves)], lambda dtype: inner.reference(*leaves, dtype=dtype)[:1]
    assert_accurate(run()[0], exact(torch.float64)[0], exact(torch.bfloat16)[0])
    assert_gradients(run, exact, leaves)
