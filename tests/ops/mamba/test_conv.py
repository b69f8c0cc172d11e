"""The causal convolution against its definition: results and gradients, on every back end."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from ridgeline.ops.mamba import reference
from tests.common import DTYPES, LAYOUTS, assert_accurate, sequence
from tests.ops.mamba.common import between, check, conv_inputs, definition, without

layouts = pytest.mark.parametrize("layout", LAYOUTS)


def test_only_the_final_state_has_a_gradient(device):
    x, state = (torch.tensor([[values]], device=device, requires_grad=True) for values in ([4.0], [1.0, 2.0, 3.0]))
    y, final = ridgeline.causal_conv1d(x, torch.ones(1, 4, device=device), initial_state=state, return_final_state=True)
    final.backward(torch.tensor([[[10.0, 20.0, 30.0]]], device=device))
    assert (y.item(), final.flatten().tolist()) == (10, [2, 3, 4])
    assert (x.grad.item(), state.grad.flatten().tolist()) == (30, [0, 10, 20])


def test_the_taps_are_in_conv1d_order():
    x, layer = torch.randn(2, 5, 30), torch.nn.Conv1d(5, 5, 4, padding=3, groups=5)
    assert_accurate(layer(x)[..., :30], reference.causal_conv1d(x, layer.weight[:, 0], layer.bias)[0])


@layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_layouts(device, dtype, layout):
    for shape in ((2, 16, 512), (3, 17, 1101)):
        found = check(conv_inputs(shape, device, dtype, layout))
        assert (found["y"].stride(1) == 1) == (found["x"].stride(1) == 1) == (layout == "channel_last")


@pytest.mark.parametrize(
    ("taps", "layout"),
    [
        (1, "time_contiguous"),
        (2, "channel_last"),
        (8, "time_contiguous"),
        (8, "channel_last"),
        (9, "time_contiguous"),
        (40, "channel_last"),
        (300, "time_contiguous"),
    ],
)
def test_any_width(device, taps, layout):
    for length in (3, 200):
        check(conv_inputs((2, 5, length), device, layout=layout, taps=taps))


@pytest.mark.parametrize("taps", [4, 9])
def test_no_options(device, taps):
    check(without(conv_inputs((2, 5, 100), device, taps=taps), "bias", "activation", "initial_state"))


@pytest.mark.parametrize("shape", [(2, 6, 0), (0, 6, 5), (2, 0, 5), (2, 6, 1)], ids=str)
def test_empty_and_single(device, shape):
    check(conv_inputs(shape, device))


def test_extreme_values(device):
    inputs = conv_inputs((2, 6, 100), device)
    assert all(value.isfinite().all() for value in check(inputs | {"x": 100 * inputs["x"]}).values())


@pytest.mark.parametrize(("taps", "layout"), [(4, "time_contiguous"), (4, "channel_last"), (9, "time_contiguous")])
def test_packed(device, taps, layout):
    bounds = [0, 0, 1, 3, 64, 64, 129, 1290, 1300, 1300]
    inputs = conv_inputs((1, 6, 1300), device, layout=layout, taps=taps, sequences=len(bounds) - 1)
    check(inputs, bounds)
    check(without(inputs, "initial_state"), bounds)


@layouts
def test_nothing_crosses_a_boundary(device, layout):
    inputs = without(conv_inputs((1, 6, 100), device, layout=layout), "initial_state")
    x = inputs["x"].clone()
    x[..., :33] = x[..., 70:] = math.nan
    y = ridgeline.causal_conv1d(
        **inputs | {"x": x.requires_grad_()}, cu_seqlens=torch.tensor([0, 33, 70, 100]).to(device)
    )
    y.sum().backward()
    exact = inputs["x"][..., 33:70].double().requires_grad_()
    alone = definition(inputs | {"x": exact}, torch.float64)[0]
    assert_accurate(y[..., 33:70], alone)
    assert_accurate(x.grad[..., 33:70], torch.autograd.grad(alone.sum(), exact)[0])


def test_a_misaligned_view_and_a_gradient_through_cat(device):
    inputs = conv_inputs((2, 8, 17), device) | {"x": torch.randn(2, 17, 27).to(device)[..., 1:9].transpose(1, 2)}
    check(inputs, cotangent=torch.randn(2, 11, 17).to(device)[:, 3:])
    check(inputs, cotangent=torch.randn(2, 17, 11).to(device).mT[:, 3:])


@given(
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(1, 700),
    st.integers(0, 9),
    st.integers(1, 2),
    st.sampled_from(LAYOUTS),
)
def test_views_of_any_offset_and_stride(device, batch, channels, length, offset, stride, layout):
    whole = sequence((batch, stride * channels + offset, stride * length + offset), device, layout=layout)
    check(conv_inputs((batch, channels, length), device) | {"x": whole[:, offset::stride, offset::stride]})


@given(st.lists(st.integers(0, 40), max_size=5))
def test_split_anywhere(device, cuts):
    inputs = conv_inputs((2, 6, 40), device)
    state, ys = inputs["initial_state"], []
    for start, end in pairwise([0, *sorted(cuts), 40]):
        y, state = ridgeline.causal_conv1d(
            **between(inputs, start, end) | {"initial_state": state}, return_final_state=True
        )
        ys.append(y)
    for pair in zip((torch.cat(ys, 2), state), definition(inputs, torch.float64), strict=True):
        assert_accurate(*pair)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("taps", "checkpoints"), [(1, 0), (4, 3), (4, 4), (9, 13)])
def test_steps(device, training, taps, checkpoints):
    inputs = without(conv_inputs((2, 6, 5), device, taps=taps), "initial_state")
    x, first = inputs["x"].requires_grad_(training), torch.randn(2, 6, checkpoints).to(device)
    state = first.clone()
    y = torch.stack([ridgeline.causal_conv1d_step(**inputs | {"x": token}, state=state) for token in x.unbind(2)], 2)
    exact = reference.causal_conv1d(**inputs, initial_state=first[..., checkpoints + 1 - taps :])[0]
    assert_accurate(y, exact)
    assert torch.equal(state, torch.cat([first, x], 2)[..., 5:])
    if training:
        assert_accurate(*(torch.autograd.grad(result.sum(), x)[0] for result in (y, exact)))
