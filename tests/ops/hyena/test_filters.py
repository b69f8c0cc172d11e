"""hyena_fir, hyena_modal and their steps against known values and the float64 reference."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from tests.common import DTYPES, LAYOUTS, assert_accurate, sequence
from tests.ops.hyena.common import Filter, streams, views

KINDS = ["fir7", "fir128", "modal16"]
kinds = pytest.mark.parametrize("kind", KINDS)
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def row(values, device):
    return torch.tensor([[values]], dtype=torch.float32, device=device)


def test_the_future_never_wraps_round(device):
    u, ones = row([0, 0, 0, 1], device), row([1] * 4, device)
    assert ridgeline.hyena_fir(u, ones, ones, torch.ones(1, 128, device=device)).tolist() == [[[0, 0, 0, 1]]]


def test_one_mode_continues_from_its_state(device):
    ones, residue = row([1, 1], device), torch.ones(1, 1, device=device)
    weights = (residue, residue * math.log(0.5))
    first, state = ridgeline.hyena_modal(row([1, 0], device), ones, ones, *weights, return_final_state=True)
    second = ridgeline.hyena_modal(row([0, 0], device), ones, ones, *weights, initial_state=state)
    torch.testing.assert_close(torch.cat([first, second], -1), row([1, 0.5, 0.25, 0.125], device))


def test_packed_sequences_start_afresh(device):
    ones, bounds = row([1] * 5, device), torch.tensor([0, 3, 5], device=device)
    y = ridgeline.hyena_fir(ones, ones, ones, torch.ones(1, 7, device=device), cu_seqlens=bounds)
    assert y.tolist() == [[[1, 2, 3, 1, 2]]]


@kinds
@layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accuracy(device, kind, layout, dtype):
    inner = Filter.make(kind, 40, 8, device)
    inputs = streams((2, 40, 1100), device, dtype, layout)
    y, _ = inner.check(*inputs, inner.state(2, dtype))
    assert y.stride() == inputs[0].stride()
    assert_accurate(inner(*inputs), inner.reference(*inputs)[0], inner.reference(*inputs, dtype=dtype)[0])


@layouts
@pytest.mark.parametrize("kind", [f"fir{k}" for k in (1, 2, 17, 18, 33, 34, 65, 66, 129, 130, 257, 258, 700)])
def test_every_tap_count(device, kind, layout):
    inner = Filter.make(kind, 6, 3, device)
    inner.check(*streams((1, 6, 900), device, torch.bfloat16, layout), inner.state(1, torch.bfloat16))
    inner.check(*streams((1, 6, 900), device, torch.float32, layout), inner.state(1))


@layouts
@pytest.mark.parametrize("modes", [1, 5, 17, 32, 33, 64])
def test_every_mode_count(device, modes, layout):
    inner = Filter.make(f"modal{modes}", 6, 3, device)
    inner.check(*streams((1, 6, 700), device, layout=layout), inner.state(1))


@kinds
@layouts
@pytest.mark.parametrize("length", [1, 2, 6, 63, 129, 255, 256, 257, 512, 8191, 100003])
def test_lengths_in_one_pass_and_split(device, kind, layout, length):
    inner = Filter.make(kind, 3, 3, device)
    inputs = streams((1, 3, length), device, layout=layout)
    exact, exact_state = inner.reference(*inputs)
    inner.check(*inputs)
    state, parts = None, []
    for start, end in pairwise([0, *sorted(torch.randint(length + 1, (3,)).tolist()), length]):
        y, state = inner(*(x[..., start:end] for x in inputs), initial_state=state, return_final_state=True)
        parts.append(y)
    assert_accurate(torch.cat(parts, -1), exact)
    assert_accurate(state, exact_state)


@kinds
@given(data=st.data())
def test_any_shape_and_strides(device, kind, data):
    torch.manual_seed(0)
    batch, groups, channels_per_group = (data.draw(st.integers(1, n)) for n in (2, 3, 15))
    shape = (batch, groups * channels_per_group, data.draw(st.integers(2, 600)))
    inner = Filter.make(kind, shape[1], groups, device)
    inner.weights = tuple(data.draw(views((1, *w.shape), device))[0].copy_(w) for w in inner.weights)
    state = data.draw(st.none() | views(inner.state(batch).shape, device))
    inputs = [data.draw(views(shape, device)) for _ in range(3)]
    before = [x.clone() for x in inputs]
    inner.check(*inputs, state)
    assert all(map(torch.equal, inputs, before))


@kinds
@layouts
@given(lengths=st.lists(st.sampled_from([0, 1, 2, 5, 32, 100, 256, 301, 1100]), min_size=1, max_size=4))
def test_packing_equals_separate_calls(device, kind, layout, lengths):
    torch.manual_seed(0)
    inner = Filter.make(kind, 4, 2, device)
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    inputs, initial = streams((1, 4, sum(lengths)), device, layout=layout), inner.state(len(lengths))
    y, state = inner(*inputs, initial_state=initial, return_final_state=True, cu_seqlens=bounds.to(device).int())
    alone = [
        inner.reference(*(x[..., start:end] for x in inputs), initial[i : i + 1])
        for i, (start, end) in enumerate(pairwise(bounds.tolist()))
    ]
    assert_accurate(y, torch.cat([part for part, _ in alone], -1))
    assert_accurate(state, torch.cat([final for _, final in alone]))


@kinds
@layouts
@pytest.mark.parametrize("length", [1, 700])
def test_padding_is_ignored_whatever_it_holds(device, kind, layout, length):
    inner = Filter.make(kind, 8, 2, device)
    inputs, initial = streams((3, 8, length), device, layout=layout), inner.state(3)
    mask = (torch.rand(3, length) < 0.7).to(device)
    mask[0, :300], mask[1, 0] = False, True
    exact, exact_state = inner.reference(*(x * mask[:, None] for x in inputs), initial)
    for x in inputs:
        x.masked_fill_(~mask[:, None], math.nan)
    y, state = inner(*inputs, initial_state=initial, return_final_state=True, padding_mask=mask.long())
    assert_accurate(y, exact)
    assert_accurate(state, exact_state)


@pytest.mark.parametrize("kind", [*KINDS, "fir1", "fir300", "modal3", "modal64"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_steps_continue_a_prefill(device, kind, dtype):
    inner = Filter.make(kind, 45, 3, device)
    inputs = streams((2, 45, 12), device, dtype)
    _, state = inner(*(x[..., :3] for x in inputs), return_final_state=True)
    y = torch.stack([inner.step(*(x[..., t] for x in inputs), state) for t in range(3, 12)], -1)
    exact, plain = inner.reference(*inputs), inner.reference(*inputs, dtype=dtype)
    assert_accurate(y, exact[0][..., 3:], plain[0][..., 3:])
    assert_accurate(state, exact[1], plain[1])


@kinds
@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)], ids=str)
def test_empty(device, kind, shape):
    inner = Filter.make(kind, shape[1], 2, device)
    initial = inner.state(shape[0])
    y, state = inner(*streams(shape, device), initial_state=initial, return_final_state=True)
    assert y.shape == shape
    assert torch.equal(state, initial)
    assert not inner(*streams(shape, device), return_final_state=True)[1].any()


@layouts
def test_a_pole_next_to_one_does_not_drift(device, layout):
    length = 2**20 if device.type == "cuda" else 2**18
    u = torch.zeros_like(sequence((1, 2, length), device, layout=layout))
    u[..., 0] = 1
    log_poles, ones = torch.tensor([[-1e-6], [-3e-8]], device=device), torch.ones_like(u)
    y = ridgeline.hyena_modal(u, ones, ones, torch.ones_like(log_poles), log_poles)
    assert_accurate(y[0], (log_poles.double() * torch.arange(length, device=device)).exp())


@layouts
def test_residues_that_cancel_keep_bf16_accuracy(device, layout):
    inner = Filter.make("modal2", 8, 1, device)
    inner.weights = tuple(torch.tensor([w], device=device) for w in ([20.0, -20.0], [-0.0100, -0.0101]))
    inner.check(*streams((1, 8, 2000), device, torch.bfloat16, layout))


@layouts
def test_fp16_products_beyond_its_range(device, layout):
    big = torch.full_like(sequence((1, 8, 300), device, torch.float16, layout), 1024)
    y = ridgeline.hyena_fir(big, 1 / big, big, torch.ones(1, 7, device=device))
    assert y[0, :, -1].tolist() == [7168] * 8


@kinds
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_filters_and_states_of_any_precision(device, kind, dtype):
    inner = Filter.make(kind, 4, 2, device)
    inner = Filter(tuple(w.to(dtype) for w in inner.weights), inner.skip.to(dtype))
    inner.check(*streams((1, 4, 300), device), inner.state(1).to(dtype))


@kinds
def test_broadcast_gates(device, kind):
    u, ones = sequence((2, 4, 300), device), torch.ones((), device=device).expand(2, 4, 300)
    Filter.make(kind, 4, 2, device).check(u, ones, ones)
    Filter.make(kind, 4, 2, device).check(ones, u, u)
