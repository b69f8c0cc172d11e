"""fft_conv and modal_filter."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from ridgeline.compat import vortex
from ridgeline.ops.hyena import fft_routes, portable, reference, routes
from ridgeline.ops.hyena.fft_routes import FftRoute
from ridgeline.runtime import device as devices
from tests.common import (
    DTYPES,
    GPUS,
    LAYOUTS,
    assert_accurate,
    assert_gradients,
    forget_plans,
    is_emulated,
    sequence,
    skip_if_emulated,
)
from tests.ops.hyena.common import Filter, random_log_poles


def check(shape, groups, taps, device, dtype=torch.float32, layout="time_contiguous"):
    u, gate = sequence(shape, device, dtype, layout), sequence(shape, device, dtype, layout)
    h, skip = torch.randn(groups, taps).to(device) / taps**0.5, torch.randn(shape[1]).to(device)
    y = ridgeline.fft_conv(u, h, skip, gate=gate)
    assert y.dtype == dtype
    assert_accurate(y, reference.fft_conv(u, h, skip, gate), reference.fft_conv(u, h, skip, gate, dtype))
    leaves = (u, h, skip, gate) if taps % 2 == 0 or taps == 777 else (u, h, None, None)
    assert_gradients(
        lambda: [ridgeline.fft_conv(*leaves[:3], gate=leaves[3])],
        lambda dtype: [reference.fft_conv(*leaves, dtype)],
        leaves,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("length", "taps"), [(1000, 1000), (100, 777), (9001, 128)])
def test_accuracy(device, layout, dtype, length, taps):
    if dtype == torch.float16 or (dtype == torch.bfloat16 and length != 1000):
        skip_if_emulated(device)
    groups = 2 if is_emulated(device) else 6
    check((2, 3 * groups, length), groups, taps, device, dtype, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@given(sizes=st.tuples(*(st.integers(n // 400 + 1, n) for n in (40, 5, 700))), taps=st.integers(1, 16))
def test_short_filters_take_no_transform(kernel_device, monkeypatch, layout, sizes, taps):
    torch.manual_seed(0)
    monkeypatch.delattr(fft_routes, "choose", raising=False)
    batch, groups, length = sizes
    check((batch, 2 * groups, length), groups, taps, kernel_device, layout=layout)


@pytest.fixture
def force(monkeypatch):
    """Make the FFT kernels take a route of one's choice, in chunks of so many rows."""
    monkeypatch.setattr(routes, "blocks_for", lambda *_: None)  # so that short filters take the transforms too
    monkeypatch.setattr(portable, "_CPU_CHUNK", 1024)

    def set_route(route, rows):
        def choose(gpu, shape):
            return fft_routes.in_chunks(fft_routes.windowed(route, shape), gpu, shape, rows * 4 * route.size)

        forget_plans()
        monkeypatch.setattr(fft_routes, "choose", choose)

    return set_route


@pytest.mark.parametrize(("radix", "layout"), [(1, "time_contiguous"), (2, "time_contiguous"), (2, "channel_last")])
@given(
    sizes=st.tuples(*(st.integers(1, n) for n in (2, 4, 5, 4500))),
    taps=st.sampled_from([1, 2, 9, 65, 500, 777]),
    rows=st.sampled_from([1, 7, 16, 100]),
)
def test_any_shape_across_chunks(device, force, radix, layout, sizes, taps, rows):
    torch.manual_seed(0)
    batch, groups, channels_per_group, length = sizes
    force(FftRoute(512, radix), rows)
    check((batch, groups * channels_per_group, length), groups, taps, device, layout=layout)


@pytest.mark.parametrize(
    "route", [FftRoute(1024), FftRoute(4096), FftRoute(8192), FftRoute(512, 6), FftRoute(512, 3, 1)], ids=repr
)
def test_routes(kernel_device, force, guard_bands, route):
    if route.points not in fft_routes.fused_points(devices.gpu(kernel_device), backward=True):
        pytest.skip("this GPU does not take that route")
    force(route, 4)
    for length, taps in ((route.size // 2 + 1, route.size // 2), (route.size + 5, route.size // 4)):
        check((1, 2, length), 1, taps, kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [*(2**n for n in range(9, 23)), *(3 * 2**n for n in range(12, 21))])
def test_every_size(layout, size):
    check((2, 3, size), 3, size, torch.device("cuda"), torch.float32, layout)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_filter_of_16_bits_and_strided_operands(device, dtype):
    u, gate = (sequence((2, 4, 1400), device, torch.bfloat16) for _ in range(2))
    h = (torch.randn(2, 800) / 20).to(device, dtype)
    for leaves in ((u[..., :700], h[:, 1:301], gate[..., 700:]), (u[..., ::2], h[:, ::2], gate[..., 700:])):
        leaves = [x.detach() for x in leaves]
        assert_gradients(
            partial(lambda u, h, gate: [ridgeline.fft_conv(u, h, gate=gate)], *leaves),
            partial(lambda u, h, gate, dtype: [reference.fft_conv(u, h, None, gate, dtype)], *leaves),
            leaves,
        )


def test_the_future_never_wraps_round(device):
    y = ridgeline.fft_conv(torch.tensor([[[0.0, 0, 0, 1]]], device=device), torch.ones(1, 128, device=device))
    torch.testing.assert_close(y.flatten().cpu(), torch.tensor([0.0, 0, 0, 1]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)], ids=str)
def test_empty(device, shape):
    assert ridgeline.fft_conv(sequence(shape, device), torch.ones(2, 3, device=device)).shape == shape


@given(
    sizes=st.tuples(*(st.integers(1, n) for n in (9, 300, 20, 2**22))),
    share=st.floats(0, 1),
    dense=st.booleans(),
    backward=st.booleans(),
)
def test_routes_waste_little_work_and_memory(sizes, share, dense, backward):
    batch, groups, channels_per_group, length = sizes
    taps = max(int(length**share), 1)
    route = fft_routes.choose(
        GPUS[2], fft_routes.Shape(batch, groups * channels_per_group, length, groups, taps, 2, dense, backward)
    )
    assert dense or route.name == "split"
    assert route.hop + taps - 1 <= route.size <= max(4 * route.hop, 2048)
    rows = route.groups * route.channels_per_group * route.windows
    assert (
        route.name == "fused"
        or rows == 1
        or 4 * route.size * rows <= max(2**28, 2 * batch * groups * channels_per_group * length)
    )


@pytest.mark.parametrize(("modes", "length"), [(1, 1), (16, 0), (16, 513), (5, 40001), (70, 300)])
def test_modal_filter(device, modes, length):
    residues, log_poles = torch.randn(3, modes).to(device), random_log_poles(3, modes).to(device)
    h = ridgeline.modal_filter(residues.bfloat16(), log_poles, length)
    assert h.dtype == torch.float32
    assert_accurate(h, reference.modal_filter(residues.bfloat16(), log_poles, length))


@pytest.mark.parametrize(("modes", "length"), [(16, 70001), (21, 300), (1, 1), (3, 0)])
def test_gradients_of_modal_filter(device, modes, length):
    weights, times = Filter.make(f"modal{modes}", 2, 2, device).weights, 100 * torch.rand(length).to(device)
    assert_gradients(
        lambda: [ridgeline.modal_filter(*weights, length)],
        lambda _: [reference.modal_filter(*weights, length)],
        weights,
    )
    assert_gradients(
        lambda: [vortex.hcl_compute_filter(*weights, times)],
        lambda _: [(weights[0].double()[..., None] * (weights[1].double()[..., None] * times).exp()).sum(1)],
        [*weights, times],
    )
