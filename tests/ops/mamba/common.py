"""Random calls, and one check of their results and gradients against the reference."""

import math
from itertools import pairwise

import torch
from torch.utils.checkpoint import checkpoint

import ridgeline
from ridgeline.ops.mamba import reference, routes
from tests.common import assert_accurate, forget_plans, sequence

CHUNK = 2**23
WITH_TIME = ("x", "u", "delta", "z", "B", "C")


def scan_inputs(
    shape, device, dtype=torch.float32, layout="time_contiguous", states=16, B=None, C=None, sequences=None
):
    """`B` and `C` are a number of groups or "constant". The layout "mixed" is what transformers passes."""
    batch, channels, length = shape
    own = "time_contiguous" if layout == "time_contiguous" else "channel_last"

    def matrix(kind):
        if kind == "constant":
            return torch.randn(channels, states).to(device)
        values = sequence((batch * (kind or 1), states, length), device, dtype, own)
        return values if kind is None else values.unflatten(0, (batch, kind))

    return {
        "u": sequence(shape, device, dtype, own),
        "delta": sequence(shape, device, dtype, "time_contiguous" if layout == "mixed" else own),
        "A": -torch.empty(channels, states).uniform_(math.log(0.01), math.log(16)).exp().to(device),
        "B": matrix(B),
        "C": matrix(C),
        "D": torch.randn(channels).to(device),
        "z": sequence(shape, device, dtype, own),
        "delta_bias": torch.empty(channels).uniform_(-6, 0).to(device),
        "delta_softplus": True,
        "initial_state": torch.randn(batch if sequences is None else sequences, channels, states).to(device),
    }


def conv_inputs(shape, device, dtype=torch.float32, layout="time_contiguous", taps=4, sequences=None):
    batch, channels, _ = shape
    return {
        "x": sequence(shape, device, dtype, layout),
        "weight": (torch.randn(channels, taps) / taps**0.5).to(device),
        "bias": torch.randn(channels).to(device),
        "activation": "silu",
        "initial_state": torch.randn(batch if sequences is None else sequences, channels, taps - 1).to(device, dtype),
    }


def without(inputs, *names):
    return {name: value for name, value in inputs.items() if name not in names}


def between(inputs, start, end):
    return {name: x[..., start:end] if name in WITH_TIME and x.dim() > 2 else x for name, x in inputs.items()}


def leader(inputs):
    return next(iter(inputs.values()))


def operation(inputs):
    return ridgeline.causal_conv1d if "x" in inputs else ridgeline.selective_scan


def scan_by_channels(dtype, **inputs):
    """The reference on a few channels at a time, since its backward pass holds the states many times over."""
    u, A = inputs["u"], inputs["A"]
    width = max(CHUNK // max(len(u) * u.shape[2] * A.shape[1], 1), 1)
    if width >= len(A) or inputs["B"].dim() != 3 or inputs["C"].dim() != 3:
        return reference.selective_scan(**inputs, dtype=dtype)
    shared = {name: inputs[name].to(torch.promote_types(dtype, torch.float32)) for name in "BC"}
    own = {
        name: x.split(width, x.dim() // 3) for name, x in inputs.items() if torch.is_tensor(x) and name not in shared
    }
    chunks = (inputs | shared | dict(zip(own, parts, strict=True)) for parts in zip(*own.values(), strict=True))
    results = [checkpoint(reference.selective_scan, **chunk, dtype=dtype, use_reentrant=False) for chunk in chunks]
    return tuple(torch.cat(parts, 1) for parts in zip(*results, strict=True))


def definition(inputs, dtype, bounds=None):
    function = reference.causal_conv1d if "x" in inputs else scan_by_channels
    if bounds is None:
        return function(**inputs, dtype=dtype)
    results = []
    for i, (start, end) in enumerate(pairwise(bounds)):
        state = {"initial_state": inputs["initial_state"][i : i + 1]} if "initial_state" in inputs else {}
        results.append(function(**between(inputs, start, end) | state, dtype=dtype))
    return torch.cat([y for y, _ in results], -1), torch.cat([state for _, state in results])


def backward_call(run, inputs, cotangents, widen=False):
    """Return the output, the final state and the gradient of every tensor, by name."""
    leaves = {
        name: (x.double() if widen else x).detach().requires_grad_() for name, x in inputs.items() if torch.is_tensor(x)
    }
    results = run(inputs | leaves)
    live = [(result, weight.to(result.dtype)) for result, weight in zip(results, cotangents, strict=True)]
    live = [pair for pair in live if pair[0].requires_grad]
    outputs, weights = [pair[0] for pair in live], [pair[1] for pair in live]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), weights, materialize_grads=True)
    return {"y": results[0].detach(), "state": results[1].detach()} | dict(zip(leaves, gradients, strict=True))


def check(inputs, bounds=None, cotangent=None):
    """Check a call with and without gradients, and that it leaves its inputs alone."""
    x, before = leader(inputs), {name: value.clone() for name, value in inputs.items() if torch.is_tensor(value)}
    cu_seqlens = None if bounds is None else torch.tensor(bounds, device=x.device)

    def run(values):
        return operation(values)(**values, return_final_state=True, cu_seqlens=cu_seqlens)

    y, state = run(inputs)
    assert (y.dtype, state.dtype) == (x.dtype, x.dtype if "x" in inputs else torch.float32)
    cotangents = [torch.randn_like(y) if cotangent is None else cotangent, torch.randn_like(state)]
    found = backward_call(run, inputs, cotangents)
    assert torch.equal(found["y"], y) and torch.equal(found["state"], state)
    exact = backward_call(lambda values: definition(values, torch.float64, bounds), inputs, cotangents, widen=True)
    plain = backward_call(lambda values: definition(values, x.dtype, bounds), inputs, cotangents)
    for name in found:
        assert_accurate(found[name], exact[name], plain[name], name)
    assert all(torch.equal(inputs[name], value) for name, value in before.items())
    return found


def force(monkeypatch, **choices):
    """Make `routes.choose_<name>` return a fixed route."""
    for name, route in choices.items():
        monkeypatch.setattr(routes, f"choose_{name}", lambda *_, route=route: route)
    forget_plans()
