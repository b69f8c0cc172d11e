"""fft_conv and modal_filter."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from ridgeline.compat import vortex
from ridgeline.hyena import backward_routes, portable, reference, routes
from tests.common import DTYPES, LAYOUTS, assert_accurate, assert_gradients, sequence
from tests.hyena.common import Filter, random_log_poles


def check(shape, groups, taps, device, dtype=torch.float32, layout="rows"):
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
    check((2, 18, length), 6, taps, device, dtype, layout)


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(routes, "MIN_SLAB", 1024)
    monkeypatch.setattr(routes, "MIN_WINDOW", 128)
    monkeypatch.setattr(backward_routes, "choose", lambda *_: None)  # so that short filters take the transforms too
    monkeypatch.setattr(routes, "choose_fft", routes.choose_fft.__wrapped__)
    monkeypatch.setattr(portable, "_CPU_SLAB", 1024)


@pytest.mark.parametrize("layout", LAYOUTS)
@given(sizes=st.tuples(*(st.integers(1, n) for n in (3, 7, 5, 400))), taps=st.sampled_from([1, 2, 9, 65, 500]))
def test_any_shape_across_slabs(device, small_slabs, layout, sizes, taps):
    torch.manual_seed(0)
    batch, groups, members, length = sizes
    check((batch, groups * members, length), groups, taps, device, layout=layout)


def test_the_future_never_wraps_round(device):
    y = ridgeline.fft_conv(torch.tensor([[[0.0, 0, 0, 1]]], device=device), torch.ones(1, 128, device=device))
    torch.testing.assert_close(y.flatten().cpu(), torch.tensor([0.0, 0, 0, 1]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)], ids=str)
def test_empty(device, shape):
    assert ridgeline.fft_conv(sequence(shape, device), torch.ones(2, 3, device=device)).shape == shape


def test_many_lengths_need_few_plans():
    plans = set()
    for length in range(1000, 101000, 500):
        route = routes.choose_fft(1, 4096, length, 4096, length, 2)
        assert 2 * length - 1 <= route.size <= 2.7 * length
        plans |= {(route.size, route.slab_windows * route.slab_channels), (route.size, route.filter_rows)}
    assert len(plans) <= 30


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
