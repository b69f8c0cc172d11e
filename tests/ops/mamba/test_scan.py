"""The selective scan against its definition: results and gradients, on every back end."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ridgeline
from ridgeline.ops.mamba import reference
from tests.common import DTYPES, assert_accurate, sequence
from tests.ops.mamba.common import WITH_TIME, between, check, definition, scan_inputs, without

# Every combination of dtype, layout and option is a compilation, so each test varies one of them.
MIXED = {"dtype": torch.bfloat16, "layout": "mixed"}


def toy(u, device, **options):
    """One channel and one state, which halves at every step."""
    u = torch.tensor([[u]], dtype=torch.float32, device=device, requires_grad=True)
    ones, A = torch.ones_like(u), torch.tensor([[-math.log(2)]], device=device)
    return u, *ridgeline.selective_scan(u, ones, A, ones, ones, return_final_state=True, **options)


def test_toy_state_and_its_gradient(device):
    state = torch.full((1, 1, 1), 4.0, device=device, requires_grad=True)
    u, y, final = toy([1, 1, 1], device, initial_state=state)
    final.sum().backward()
    assert y.flatten().tolist() == pytest.approx([3, 2.5, 2.25])
    assert state.grad.item() == pytest.approx(0.125)
    assert u.grad.flatten().tolist() == pytest.approx([0.25, 0.5, 1])


def test_toy_packed(device):
    u, y, final = toy([1] * 5, device, cu_seqlens=torch.tensor([0, 3, 5], device=device, dtype=torch.int32))
    y.sum().backward()  # a gradient with strides of zero
    assert y.flatten().tolist() == pytest.approx([1, 1.5, 1.75, 1, 1.5])
    assert final.flatten().tolist() == pytest.approx([1.75, 1.5])
    assert u.grad.flatten().tolist() == pytest.approx([1.75, 1.5, 1, 1.5, 1])


@pytest.mark.parametrize(
    ("dtype", "layout"), list(zip(DTYPES, ["time_contiguous", "channel_last", "mixed"], strict=True)), ids=str
)
def test_dtypes_and_layouts(device, dtype, layout):
    for shape in ((2, 16, 384), (2, 13, 301)):
        found = check(scan_inputs(shape, device, dtype, layout))
        assert (found["y"].stride(1) == 1) == (layout != "time_contiguous")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["time_contiguous", "channel_last", "mixed"])
def test_every_dtype_in_every_layout(dtype, layout):
    for shape in ((2, 96, 1024), (3, 100, 1003)):
        check(scan_inputs(shape, "cuda", dtype, layout))


@pytest.mark.parametrize("states", [1, 8, 11, 37, 256])
def test_any_number_of_states(device, states):
    check(scan_inputs((1, 4, 70), device, states=states))


@pytest.mark.parametrize(("B", "C"), [(2, 3), ("constant", None), (12, "constant"), ("constant", "constant")])
def test_grouped_and_constant_matrices(device, B, C):
    check(scan_inputs((2, 12, 150), device, B=B, C=C))


def test_no_options(device):
    inputs = without(scan_inputs((2, 16, 150), device), "D", "z", "delta_bias", "delta_softplus", "initial_state")
    check(inputs | {"delta": inputs["delta"].abs() / 10})


def test_parameters_and_matrices_keep_their_own_dtypes(device):
    inputs = scan_inputs((2, 16, 150), device, **MIXED)
    narrow = {name: inputs[name].half() for name in ("A", "D", "delta_bias", "initial_state")}
    found = check(inputs | narrow | {"B": inputs["B"].float()})
    assert [found[name].dtype for name in ("A", "B", "C")] == [torch.float16, torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_extreme_values(device, dtype):
    inputs = scan_inputs((2, 16, 300), device, dtype, "time_contiguous" if dtype == torch.float32 else "mixed")
    for name, reach in (("u", 51), ("z", 118), ("delta", 100)):
        inputs[name].uniform_(-reach, reach)
    inputs["A"][0, :2] = torch.tensor([-16.0, 0.0])
    assert all(value.isfinite().all() for value in check(inputs).values())


def test_tiny_steps_and_a_nearly_shut_gate_keep_their_precision(device):
    inputs = without(scan_inputs((2, 16, 300), device), "D", "initial_state")
    check(inputs | {"delta": inputs["delta"] - 15, "z": inputs["z"] - 20})


@pytest.mark.parametrize("shape", [(2, 16, 0), (0, 16, 5), (2, 0, 5), (2, 16, 1)], ids=str)
def test_empty_and_single(device, shape):
    check(scan_inputs(shape, device))


@pytest.mark.parametrize("bounds", [[0, 300], [0, 0, 1, 64, 64, 129, 300, 300], [0, 128, 256, 300]], ids=len)
def test_packed(device, bounds):
    check(scan_inputs((1, 16, 300), device, sequences=len(bounds) - 1), bounds)
    check(without(scan_inputs((1, 16, 300), device, **MIXED), "initial_state"), bounds)


def test_nothing_crosses_a_boundary(device):
    inputs = without(scan_inputs((1, 16, 200), device), "initial_state")
    poisoned = {name: inputs[name].clone() for name in ("u", "delta", "B", "C", "z")}
    for x in poisoned.values():
        x[..., :70] = x[..., 150:] = math.nan
        x.requires_grad_()
    y = ridgeline.selective_scan(**inputs | poisoned, cu_seqlens=torch.tensor([0, 70, 150, 200], device=device))
    y.sum().backward()
    alone = check(between(inputs, 70, 150), cotangent=torch.ones_like(y[..., 70:150]))
    assert_accurate(y[..., 70:150], alone["y"].double())
    assert_accurate(poisoned["z"].grad[..., 70:150], alone["z"].double())
    assert all(x.grad[..., 70:150].isfinite().all() for x in poisoned.values())


@settings(max_examples=12)
@given(st.integers(1, 3), st.integers(9, 20), st.integers(1, 280), st.integers(0, 9), st.integers(1, 2), st.booleans())
def test_views_of_any_offset_and_stride(device, batch, channels, length, offset, stride, channel_last):
    options = MIXED if channel_last else {}
    inputs = scan_inputs((batch, channels, length), device, **options)
    for name in ("u", "delta", "z", "B", "C"):
        rows, layout = inputs[name].shape[1], "channel_last" if inputs[name].stride(1) == 1 else "time_contiguous"
        whole = sequence((batch, stride * rows + offset, stride * length + offset), device, inputs[name].dtype, layout)
        inputs[name] = whole[:, offset::stride, offset::stride]
    check(inputs)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 200), max_size=4))
def test_split_anywhere(device, cuts):
    inputs = scan_inputs((2, 16, 200), device)
    state, ys = inputs["initial_state"], []
    for start, end in pairwise([0, *sorted(cuts), 200]):
        y, state = ridgeline.selective_scan(
            **between(inputs, start, end) | {"initial_state": state}, return_final_state=True
        )
        ys.append(y)
    for pair in zip((torch.cat(ys, 2), state), definition(inputs, torch.float64), strict=True):
        assert_accurate(*pair)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("states", "groups"), [(16, None), (37, 2), (300, 6)])
def test_steps(device, training, states, groups):
    states = min(states, 256) if training else states  # only the step's own kernel has no limit
    inputs = scan_inputs((2, 6, 5), device, states=states, B=groups, C=groups)
    u, first = inputs["u"].requires_grad_(training), inputs.pop("initial_state")
    state = first.mT.contiguous().mT if groups == 2 else first.clone()
    tokens = [
        {name: x[..., t] if torch.is_tensor(x) and x.dim() > 2 else x for name, x in inputs.items()} for t in range(5)
    ]
    y = torch.stack([ridgeline.selective_scan_step(**token, state=state) for token in tokens], 2)
    exact, final = reference.selective_scan(**inputs, initial_state=first)
    assert_accurate(y, exact)
    assert_accurate(state, final)
    if training:
        assert_accurate(*(torch.autograd.grad(result.sum(), u)[0] for result in (y, exact)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_step_in_16_bits_and_without_options(device, dtype):
    inputs = scan_inputs((2, 6, 1), device, dtype)
    for chosen in (inputs | {"A": inputs["A"].to(dtype)}, without(inputs, "D", "z", "delta_bias")):
        token = {name: x[..., 0] if name in WITH_TIME else x for name, x in without(chosen, "initial_state").items()}
        state = inputs["initial_state"].clone()
        found = ridgeline.selective_scan_step(**token, state=state)[..., None], state
        for triple in zip(found, definition(chosen, torch.float64), definition(chosen, dtype), strict=True):
            assert_accurate(*triple)


def test_the_references_two_recurrences_agree():
    decays, inputs = torch.rand(2, 3, 300, dtype=torch.float64)
    torch.testing.assert_close(reference.recur_by_doubling(decays, inputs), reference.recur_by_steps(decays, inputs))
