"""Sizes that overflow indices and grids, memory bounds, repeatability, and stores that might stray."""

import pytest
import torch

import ridgeline
from ridgeline.bench import mamba, timing
from ridgeline.bench.mamba_baselines import both_passes
from ridgeline.runtime import checks
from tests.common import LAYOUTS, assert_accurate
from tests.ops.mamba.common import backward_call, check, conv_inputs, definition, operation, scan_inputs, without

layouts = pytest.mark.parametrize("layout", LAYOUTS)
makers = pytest.mark.parametrize("make", [scan_inputs, conv_inputs])


def scan(*inputs):
    return ridgeline.selective_scan(*inputs, True)


@pytest.mark.gpu
@makers
@layouts
def test_past_2_to_the_31_elements(large_gpu, make, layout):
    channels, length = 12288, 174763
    x = torch.randn(
        (1, channels, length) if layout == "time_contiguous" else (1, length, channels),
        device="cuda",
        dtype=torch.bfloat16,
    )
    x = x if layout == "time_contiguous" else x.mT
    small = without(make((1, 2, length), "cuda", torch.bfloat16, layout), "initial_state", "z")
    small |= {name: x[:, -2:] for name in ("x", "u", "delta") if name in small}
    large = small | {name: x for name in ("x", "u", "delta") if name in small}
    large |= {
        name: torch.cat([small[name]] * (channels // 2))
        for name in ("A", "D", "delta_bias", "weight", "bias")
        if name in small
    }

    def run(values):
        return operation(values)(**values, return_final_state=True)

    dstate = torch.zeros_like(run(large)[1])
    found = backward_call(run, large, [x, dstate])
    cotangents = [x[:, -2:], dstate[:, -2:]]
    exact = backward_call(lambda values: definition(values, torch.float64), small, cotangents, widen=True)
    plain = backward_call(lambda values: definition(values, x.dtype), small, cotangents)
    for name in found.keys() - {"B", "C"}:  # those are sums over all channels
        assert_accurate(
            found[name][:, -2:] if found[name].dim() == 3 else found[name][-2:], exact[name], plain[name], name
        )


@makers
@layouts
@pytest.mark.parametrize("shape", [(1, 65536, 4), (65536, 2, 4)], ids=str)
def test_no_grid_limit(real_device, make, layout, shape):
    check(make(shape, real_device, layout=layout, **({"states": 2} if make is scan_inputs else {})))


@pytest.mark.gpu
def test_slow_states_stay_accurate_over_a_long_sequence():
    inputs = scan_inputs((1, 4, 300_000), "cuda")
    check(inputs | {"A": inputs["A"] / 1000})


@pytest.mark.gpu
@pytest.mark.parametrize("setting", mamba._MAIN, ids=str)
def test_gradients_repeat_bit_for_bit_in_bounded_memory(large_gpu, setting):
    device = torch.device("cuda")
    inputs, dy = setting.scan_inputs(device), setting.sequence(device)
    for function, values in (
        (scan, inputs),
        (lambda *a: ridgeline.causal_conv1d(*a, "silu"), setting.conv_inputs(device)),
    ):
        first = both_passes(function, values, dy)
        assert all(all(map(torch.equal, both_passes(function, values, dy), first)) for _ in range(20))
    # The output and three gradients are four activations, and scratch space under two. The states would be 16 or more.
    assert timing.peak_bytes(lambda: both_passes(scan, inputs, dy), device) <= 6 * dy.nbytes + 2**21


def test_the_pytorch_fallback_never_holds_all_the_states():
    setting, device = mamba.Setting(1, 64, 2048, states=64, dtype=torch.float32), torch.device("cpu")
    inputs, dy = setting.scan_inputs(device), setting.sequence(device)
    assert timing.peak_bytes(lambda: both_passes(scan, inputs, dy), device) < setting.states * dy.nbytes / 2


@makers
@layouts
@pytest.mark.parametrize("bounds", [None, [5, 900, -7, 40, 2**31 - 1]], ids=["plain", "bad boundaries"])
def test_no_store_strays(kernel_device, guard_bands, monkeypatch, make, layout, bounds):
    monkeypatch.setattr(checks, "sequences", lambda *_: 4 if bounds else 1)  # as on a GPU, where they are not read
    inputs = make(
        (1, 13, 139),
        kernel_device,
        torch.bfloat16,
        layout if make is conv_inputs or layout == "time_contiguous" else "mixed",
        sequences=bounds and 4,
    )
    options = {"return_final_state": True, "cu_seqlens": bounds and torch.tensor(bounds, device=kernel_device)}
    cotangents = [torch.ones_like(inputs.get("x", inputs.get("u"))), inputs["initial_state"]]
    backward_call(lambda values: operation(values)(**values, **options), inputs, cotangents)
