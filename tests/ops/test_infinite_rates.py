"""A `log_poles` or an `A` of minus infinity is a state that forgets at once.

The references would compute infinity times zero, so they get a finite rate that forgets as wholly in float64.
"""

import math
from dataclasses import replace

import pytest
import torch

import ridgeline
from ridgeline.compat import vortex
from ridgeline.ops.hyena import reference, routes
from tests.common import LAYOUTS, assert_accurate
from tests.ops.hyena.common import Filter, streams
from tests.ops.mamba.common import backward_call, between, definition, scan_inputs, without

FORGETS = -1e12
extremes = pytest.mark.parametrize("rate", [-math.inf, torch.finfo(torch.float32).min])


def with_rate(rates, rate):
    """Return a leaf with `rate` in every third column."""
    rates = rates.detach().clone()
    rates[:, ::3] = rate
    return rates.requires_grad_()


def assert_same_gradients(found, leaves, exact, exact_leaves):
    given = [torch.randn_like(result) for result in found]
    gradients = torch.autograd.grad(found, leaves, given)
    expected = torch.autograd.grad(exact, exact_leaves, [each.double() for each in given])
    for i, pair in enumerate(zip((*found, *gradients), (*exact, *expected), strict=True)):
        assert_accurate(pair[0], pair[1].double(), name=i)


@extremes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("segments", [1, 3])
def test_the_modal_filter(device, monkeypatch, rate, layout, segments):
    choose = routes.choose
    monkeypatch.setattr(routes, "choose", lambda *call: replace(choose(*call), segments=segments))
    usual = Filter.make("modal16", 5, 5, device)
    inner, finite = (Filter((usual.weights[0], with_rate(usual.weights[1], r)), usual.skip) for r in (rate, FORGETS))
    leaves = [x.requires_grad_() for x in (*streams((2, 5, 801), device, layout=layout), usual.state(2))]
    found = inner(*leaves[:3], initial_state=leaves[3], return_final_state=True)
    assert_same_gradients(found, [*leaves, inner.weights[1]], finite.reference(*leaves), [*leaves, finite.weights[1]])


@torch.no_grad()
def test_a_filter_of_such_modes_has_one_tap(device):
    residues, (x1, x2, v) = torch.randn(3, 16).to(device), streams((1, 3, 300), device)
    log_poles, bounds = torch.full_like(residues, -math.inf), torch.tensor([0, 7, 7, 300], device=device)
    exact = (x2 * residues.sum(1)[:, None] * x1 * v).double()
    assert_accurate(ridgeline.hyena_modal(x1, x2, v, residues, log_poles, cu_seqlens=bounds), exact)
    state = torch.randn(1, 3, 16).to(device)
    token = ridgeline.hyena_modal_step(x1[..., 0], x2[..., 0], v[..., 0], residues, log_poles, state=state)
    assert_accurate(token, exact[..., 0])
    assert_accurate(state, (x1 * v)[..., :1].expand_as(state).double())


@extremes
@pytest.mark.parametrize("has_times", [False, True])
def test_building_the_filter(device, rate, has_times):
    residues, usual = Filter.make("modal16", 2, 2, device).weights
    log_poles, finite, times = with_rate(usual, rate), with_rate(usual, FORGETS), torch.arange(700.0, device=device)
    residues.requires_grad_()
    if has_times:
        h = vortex.hcl_compute_filter(residues, log_poles, times.requires_grad_())
        assert torch.autograd.grad(h.sum(), times, retain_graph=True)[0][1:].isfinite().all()
    else:
        h = ridgeline.modal_filter(residues, log_poles, 700)
    exact = reference.modal_filter(residues, finite, 700)
    assert_same_gradients([h], [residues, log_poles], [exact], [residues, finite])


@extremes
def test_the_scan(device, rate):
    inputs = scan_inputs((2, 4, 301), device)
    extreme, finite = (inputs | {"A": with_rate(inputs["A"], r).detach()} for r in (rate, FORGETS))
    cotangents = [torch.randn_like(inputs[name]) for name in ("u", "initial_state")]
    found = backward_call(lambda call: ridgeline.selective_scan(**call, return_final_state=True), extreme, cotangents)
    exact = backward_call(lambda call: definition(call, torch.float64), finite, cotangents, widen=True)
    for name in found:
        assert_accurate(found[name], exact[name], name=name)

    token = {name: x[..., 0] if name in ("u", "delta", "z", "B", "C") else x for name, x in extreme.items()}
    y = ridgeline.selective_scan_step(**without(token, "initial_state"), state=inputs["initial_state"].clone())
    assert_accurate(y, definition(between(finite, 0, 1), torch.float64)[0][..., 0])


@torch.no_grad()
def test_a_rate_that_is_no_number_stays_visible(device):
    usual, inputs = Filter.make("modal16", 3, 3, device), scan_inputs((2, 4, 301), device)
    inner = Filter((usual.weights[0], with_rate(usual.weights[1], math.nan)), usual.skip)
    assert inner(*streams((1, 3, 300), device)).isnan().all()
    assert ridgeline.modal_filter(*inner.weights, 10).isnan().all()
    assert ridgeline.selective_scan(**inputs | {"A": with_rate(inputs["A"], math.nan)}).isnan().all()
