"""ssd and ssd_step on every back end and route, against the float64 definition."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ridgeline
from ridgeline.ops.ssd import calls, operations, reference, routes
from ridgeline.runtime import device as devices
from ridgeline.runtime.dispatch import unchecked
from tests.common import (
    DTYPES,
    GPUS,
    assert_accurate,
    assert_follows_a_side_stream,
    assert_gradients,
    is_emulated,
    is_hopper,
    skip_if_emulated,
)
from tests.ops.ssd.common import force, inputs


def expected(given, dtype, bounds=None):
    if bounds is None:
        return list(reference.ssd(**given, dtype=dtype))
    found = []
    for i, (start, end) in enumerate(pairwise(bounds)):
        own = {name: given[name][:, start:end] for name in ("x", "dt", "B", "C", "z") if name in given}
        found.append(reference.ssd(**given | own | {"initial_state": given["initial_state"][i : i + 1]}, dtype=dtype))
    return [torch.cat([y for y, _ in found], 1), torch.cat([state for _, state in found])]


def check(given, bounds=None, gradients=True):
    x = given["x"]
    packing = {} if bounds is None else {"cu_seqlens": torch.tensor(bounds, device=x.device)}

    def run():
        return list(ridgeline.ssd(**given, **packing, return_final_state=True))

    y, final = found = run()
    assert (y.dtype, final.dtype, y.is_contiguous()) == (x.dtype, torch.float32, True)
    for each in zip(found, expected(given, torch.float64, bounds), expected(given, x.dtype, bounds), strict=True):
        assert_accurate(*each)
    if gradients:
        leaves = [each for each in given.values() if isinstance(each, torch.Tensor)]
        return assert_gradients(run, lambda dtype: expected(given, dtype, bounds), leaves)
    return found


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_passes(device, dtype):
    if dtype == torch.float16:
        skip_if_emulated(device)
    check(inputs(device, dtype, batch=2, heads=16 if device.type == "cuda" else 8, groups=2, length=70))


@pytest.mark.parametrize("uses_wgmma", [True, False])
def test_segments_shares_slices_and_parts_of_the_states(kernel_device, monkeypatch, guard_bands, uses_wgmma):
    small = {} if uses_wgmma else {"uses_wgmma": False, "width": 64, "stages": 2}
    force(monkeypatch, segments=3, share=3, **small)
    if uses_wgmma and not is_hopper(kernel_device):
        pytest.skip("this GPU cannot run the route")
    if not uses_wgmma and is_emulated(kernel_device):
        monkeypatch.setattr(devices, "gpu", lambda device: GPUS[0])  # on which some scans have one stage, and some two
    check(inputs(kernel_device, length=200, heads=8, channels=72, states=72))


@pytest.mark.parametrize("bounds", [[0, 0, 64, 65, 65, 200], [0, 130, 130]])
def test_packed_sequences_with_states(device, bounds):
    check(inputs(device, length=bounds[-1], heads=8, sequences=len(bounds) - 1), bounds)


@pytest.mark.parametrize("segments", [1, 3])
def test_the_aggregates_that_shards_exchange(device, monkeypatch, segments):
    force(monkeypatch, segments=segments)
    given = inputs(device, length=200)
    dy, state = torch.randn_like(given["x"]), given["initial_state"].zero_().requires_grad_()
    tensors = [given[name] for name in ("x", "dt", "A", "B", "C", "D", "dt_bias")]
    call = calls.BackwardCall(*tensors, True, -math.inf, math.inf, None, False, None)
    found = [operations.AGGREGATE(each, unchecked)[0] for each in (call, call._replace(dy=dy))]
    runs = [expected(given, dtype) for dtype in (torch.float64, dy.dtype)]
    right = [(final, torch.autograd.grad(y, state, dy.to(y.dtype))[0].double()) for y, final in runs]
    for each in zip(found, *right, strict=True):
        assert_accurate(*each)


def test_a_limit_a_gate_and_a_skip_for_each_channel(device):
    given = inputs(device, length=66, heads=8) | {"dt_limit": (0.0625, 0.25), "D": torch.randn(8, 16, device=device)}
    del given["dt_bias"]
    given["dt"] = given["dt"].round() - 2  # a rounding must not decide which side of a limit it is on
    check(given | {"z": torch.randn_like(given["x"]), "initial_state": None})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "states", "groups"),
    [(64, 128, 8), (64, 256, 1), (640, 64, 1), (128, 256, 1), (32, 64, 1), (80, 128, 2)],
)
def test_the_sizes_of_models(channels, states, groups):
    given = inputs("cuda", batch=2, length=300, heads=16, channels=channels, groups=groups, states=states)
    torch.manual_seed(1)
    found = check(given)
    torch.manual_seed(1)
    assert all(map(torch.equal, found, check(given)))


@pytest.mark.parametrize("rate", [0.0, -1e-7, -1e4, -1e30, -math.inf])
def test_decays_near_0_and_1(device, rate):
    given = inputs(device, length=130, heads=1) | {"A": torch.tensor([rate], device=device)}
    check(given, gradients=False)
    leaves = [
        given[name].requires_grad_() for name in ("x", "A", "B", "C", "initial_state", *["dt"] * (rate > -math.inf))
    ]
    assert all(each.isfinite().all() for each in torch.autograd.grad(ridgeline.ssd(**given).sum(), leaves))


@settings(max_examples=15)
@given(st.data())
def test_any_sizes_and_options(real_device, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    batch, length, groups, members = (data.draw(st.integers(*span)) for span in ((0, 2), (0, 140), (1, 2), (0, 3)))
    channels, states = (data.draw(st.sampled_from([0, 3, 8, 24])) for _ in range(2))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float16]))
    given = inputs(real_device, dtype, batch, length, groups * members, channels, groups, states)
    given = {
        name: x
        for name, x in given.items()
        if name not in ("D", "dt_bias", "initial_state") or data.draw(st.booleans())
    }
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    found = [each.double() for each in ridgeline.ssd(**given, return_final_state=True)]
    torch.testing.assert_close(found, expected(given, torch.float64), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trains", [False, True])
def test_steps_go_on_as_the_sequence_does(device, dtype, trains):
    given = inputs(device, dtype, batch=2, length=3, heads=4, channels=6, groups=2, states=40) | {
        "dt_limit": (0.01, 0.3)
    }
    given["z"], state = torch.randn_like(given["x"]), given["initial_state"].mT.contiguous().mT
    given["x"].requires_grad_(trains)
    fixed = {name: given[name] for name in ("A", "D", "dt_bias", "dt_softplus", "dt_limit")}
    ys = [
        ridgeline.ssd_step(**{n: given[n][:, t] for n in ("x", "dt", "B", "C", "z")}, **fixed, state=state)
        for t in range(3)
    ]
    for each in zip((torch.stack(ys, 1), state), expected(given, torch.float64), expected(given, dtype), strict=True):
        assert_accurate(*each)
    assert ys[-1].requires_grad == state.requires_grad == trains


def test_gradcheck():
    given = {
        name: x.double().requires_grad_()
        for name, x in inputs("cpu", length=5, channels=2, states=3, sequences=2).items()
        if x is not True
    }

    def run(*values):
        options = {"dt_softplus": True, "return_final_state": True, "cu_seqlens": torch.tensor([0, 2, 5])}
        return ridgeline.ssd(**dict(zip(given, values, strict=True)), **options)

    assert torch.autograd.gradcheck(run, tuple(given.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(run, tuple(given.values()), fast_mode=True)


def test_compiles_whole_and_follows_autocast(real_device):
    compiled = torch.compile(ridgeline.ssd, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (70, 200):
        given = inputs(real_device, batch=2, length=length)
        leaves = [given[name].requires_grad_() for name in ("x", "dt", "A", "D")]
        found, eager = (torch.autograd.grad(run(**given).square().sum(), leaves) for run in (compiled, ridgeline.ssd))
        torch.testing.assert_close(found, eager)
    with torch.autocast(real_device.type, torch.bfloat16):
        y = ridgeline.ssd(**given | {name: given[name].float() for name in "xBC"})
    assert torch.equal(y, ridgeline.ssd(**given))

    state, token = given.pop("initial_state"), {name: given[name][:, 0] for name in ("x", "dt", "B", "C")}
    with torch.no_grad():
        step, other = torch.compile(ridgeline.ssd_step, fullgraph=True, backend="aot_eager"), state.clone()
        assert torch.equal(step(**given | token, state=state), ridgeline.ssd_step(**given | token, state=other))
    assert torch.equal(state, other)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_never_synchronises(dtype):
    given = inputs("cuda", dtype, length=999, sequences=2) | {"cu_seqlens": torch.tensor([0, 77, 999], device="cuda")}

    def both_passes(x):
        y = ridgeline.ssd(**given | {"x": (x := x.detach().requires_grad_())})
        return [y, *torch.autograd.grad(y, x, y)]

    assert_follows_a_side_stream(both_passes, given["x"])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(large_gpu):
    given = inputs("cuda", length=1024, heads=64, channels=64, states=64) | {"initial_state": None}
    many = {name: given[name].repeat(513, 1, *[1] * (given[name].dim() - 2)) for name in ("x", "dt", "B", "C")}
    found = []
    for own in (given, given | many):
        y = ridgeline.ssd(**own | {name: own[name].requires_grad_() for name in "xB"})
        found.append([each[-1].clone() for each in (y, *torch.autograd.grad(y, [own["x"], own["B"]], y))])
    for small, large in zip(*found, strict=True):
        assert (small - large).norm() < 0.01 * small.norm()


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_routes_fit_and_cut_the_length_only_when_heads_are_few(gpu):
    few, many = (routes.choose(gpu, routes.Shape(1, 512, heads, 64, 1, 128), 2) for heads in (8, 128))
    assert few.segments > 8 and many.segments == 1
    assert max(few.gradients_bytes, few.scan_bytes(True, few.scan_stages(gpu, True))) <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(1, 9, 32)}, ValueError, r"x has shape \(1, 9, 32\), expected \(batch, length, heads, P\)"),
        ({"dt": torch.ones(1, 9, 3)}, ValueError, r"dt has shape \(1, 9, 3\)"),
        ({"A": torch.ones(2, 16)}, ValueError, r"A has shape \(2, 16\), expected \(heads,\)"),
        ({"A": torch.ones(2, dtype=torch.complex64)}, TypeError, "A has dtype torch.complex64"),
        ({"B": torch.ones(1, 9, 3, 16)}, ValueError, "groups dividing 2 heads"),
        ({"C": torch.ones(1, 9, 1, 8)}, ValueError, r"C has shape \(1, 9, 1, 8\)"),
        ({"D": torch.ones(32)}, ValueError, r"D has shape \(32,\)"),
        ({"z": torch.ones(1, 9, 2, 1).bfloat16()}, ValueError, "z has shape"),
        ({"dt_limit": 0.1}, TypeError, "dt_limit must be a pair"),
        ({"dt_limit": (1, 0)}, ValueError, "the least step and then the most"),
        ({"cu_seqlens": torch.tensor([0, 4, 9])}, ValueError, r"initial_state has shape \(1, 2, 16, 16\)"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        ridgeline.ssd(**inputs("cpu", length=9) | changes)
