"""The drop-in functions against the definitions, and against the packages themselves where they are installed."""

import inspect

import pytest
import torch
from torch.nn.functional import linear, rms_norm

from ridgeline.compat import causal_conv1d, mamba_ssm
from ridgeline.ops.mamba import reference
from tests.common import assert_accurate
from tests.ops.mamba.common import conv_inputs, scan_inputs, without


def test_selective_scan_fn(device):
    inputs = without(scan_inputs((2, 16, 70), device), "initial_state")
    found = mamba_ssm.selective_scan_fn(*inputs.values(), True)
    for pair in zip(found, reference.selective_scan(**inputs), strict=True):
        assert_accurate(*pair)
    assert torch.equal(mamba_ssm.selective_scan_fn(**inputs), found[0])


def one_token(device, batch=3):
    inputs = scan_inputs((batch, 6, 1), device, B=2, C=2)
    state = inputs.pop("initial_state")
    y, final = reference.selective_scan(**inputs, initial_state=state)
    return state, [x[..., 0] if torch.is_tensor(x) and x.dim() > 2 else x for x in inputs.values()], y[..., 0], final


@pytest.mark.parametrize("mergeable", [True, False])
def test_a_state_update_with_heads(device, mergeable):
    state, (x, dt, A, B, C, D, z, bias, _), y, final = one_token(device)
    state = state.unflatten(1, (2, 3))
    state = state if mergeable else state.transpose(1, 2).contiguous().transpose(1, 2)
    x, dt, z = (value.unflatten(1, (2, 3)) for value in (x, dt, z))
    A, D, bias = (value.unflatten(0, (2, 3)) for value in (A, D, bias))
    assert_accurate(mamba_ssm.selective_state_update(state, x, dt, A, B, C, D, z, bias, True).flatten(1), y)
    assert_accurate(state.flatten(1, 2), final)


def test_a_state_update_in_mixed_dtypes(device):
    state, (x, *rest), y, final = one_token(device)
    state, x = state.half(), x.half()
    found = mamba_ssm.selective_state_update(state, x, *rest)
    assert found.dtype == torch.float16
    torch.testing.assert_close((found.double(), state.double()), (y, final), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("indices", [[4, 0, 2], [-1, 0, 9], [-1, -1, -1]], ids=str)
def test_a_state_update_of_chosen_rows(device, indices):
    state, arguments, y, final = one_token(device)
    cache, real = torch.randn(5, 6, 16).to(device), [i for i, row in enumerate(indices) if 0 <= row < 5]
    rows = [indices[i] for i in real]
    cache[rows] = state[real]
    expected_cache, expected = cache.double(), torch.zeros_like(y)
    expected_cache[rows], expected[real] = final[real], y[real]
    assert_accurate(mamba_ssm.selective_state_update(cache, *arguments, torch.tensor(indices).to(device)), expected)
    assert_accurate(cache, expected_cache)


def inner_arguments(device):
    shapes = {"xz": (2, 32, 70), "conv1d_weight": (16, 1, 4), "conv1d_bias": (16,), "x_proj_weight": (35, 16)}
    shapes |= {"delta_proj_weight": (16, 3), "out_proj_weight": (5, 16), "out_proj_bias": (5,), "A": (16, 16)}
    shapes |= dict.fromkeys(["D", "delta_bias", "B_proj_bias", "C_proj_bias"], (16,))
    shapes |= dict.fromkeys(["b_rms_weight", "c_rms_weight", "dt_rms_weight"], (16,))
    arguments = {name: torch.randn(shape).to(device) / 2 for name, shape in shapes.items()}
    return arguments | {"A": -arguments["A"].abs()}


def test_mamba_inner_fn(device):
    arguments = {name: x.requires_grad_() for name, x in inner_arguments(device).items()}
    a = {name: x.double() for name, x in arguments.items()}
    x = reference.causal_conv1d(a["xz"][:, :16], a["conv1d_weight"][:, 0], a["conv1d_bias"], "silu")[0]
    dt, B, C = linear(x.mT, a["x_proj_weight"]).split([3, 16, 16], -1)
    parts = (linear(dt, a["delta_proj_weight"]), B + a["B_proj_bias"], C + a["C_proj_bias"])
    delta, B, C = (
        rms_norm(part, (16,), a[f"{name}_rms_weight"], 1e-6).mT
        for part, name in zip(parts, ("dt", "b", "c"), strict=True)
    )
    y = reference.selective_scan(x, delta, a["A"], B, C, a["D"], a["xz"][:, 16:], a["delta_bias"], True)[0]
    results = mamba_ssm.mamba_inner_fn(**arguments), linear(y.mT, a["out_proj_weight"], a["out_proj_bias"])
    assert_accurate(*results)
    for pair in zip(*(torch.autograd.grad(y.square().sum(), list(arguments.values())) for y in results), strict=True):
        assert_accurate(*pair)


def test_final_states_may_overwrite_the_initial_ones(device):
    x, weight, bias, activation, state = conv_inputs((2, 6, 9), device).values()
    exact = reference.causal_conv1d(x, weight, bias, activation, state)
    y, final = causal_conv1d.causal_conv1d_fn(x.requires_grad_(), weight, bias, None, state, True, state, "swish")
    y.sum().backward()
    assert final is state
    for pair in zip((y, final), exact, strict=True):
        assert_accurate(*pair)


@pytest.mark.parametrize("with_states", [False, True])
def test_seq_idx(device, with_states):
    x, weight, bias, activation, state = conv_inputs((2, 6, 9), device, layout="channel_last").values()
    seq_idx = torch.tensor([[0, 0, 1, 1, 1, 1, 1, -1, -1], [1] * 9], device=device, dtype=torch.int32)
    found = causal_conv1d.causal_conv1d_fn(
        x, weight, bias, seq_idx, state if with_states else None, activation=activation
    )
    expected = reference.causal_conv1d(x, weight, bias, activation, state if with_states else None)[0]
    expected[0, :, 2:] = reference.causal_conv1d(x[:1, :, 2:], weight, bias, activation)[0]
    expected[0, :, 7:] = 0
    assert_accurate(found, expected)


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize("chosen_rows", [False, True])
def test_updates_of_any_length(device, ring, chosen_rows):
    x, weight, bias, activation, _ = conv_inputs((2, 6, 12), device).values()
    indices = torch.tensor([2, 0], device=device) if chosen_rows else None
    state, seen, ys = x.new_zeros(3 if chosen_rows else 2, 6, 5), torch.tensor([0, 3], device=device), []
    for part in x.split([1, 2, 1, 7, 1], 2):
        tokens = part.squeeze(2)
        y = causal_conv1d.causal_conv1d_update(tokens, state, weight, bias, activation, seen if ring else None, indices)
        assert y.shape == tokens.shape
        seen += part.shape[2]
        ys.append(y.view(part.shape))
    assert_accurate(torch.cat(ys, 2), reference.causal_conv1d(x, weight, bias, activation)[0])
    assert torch.equal(state[2 if chosen_rows else 0], x[0, :, -5:].roll(12 % 5 if ring else 0, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: causal_conv1d.causal_conv1d_fn(x, w, None, x[:, 0].int(), None, True), "no final states"),
        (lambda x, w: causal_conv1d.causal_conv1d_fn(x, w, None, x[0].int()), "seq_idx has shape"),
        (lambda x, w: causal_conv1d.causal_conv1d_fn(x, w, None, None, None, True, x), "final_states_out has shape"),
        (lambda x, w: causal_conv1d.causal_conv1d_update(x, x[..., :2].clone(), w), "K - 1 or more"),
        (lambda x, w: mamba_ssm.selective_state_update(x[..., None], x[:, 1:], x, w, w, w), r"x has shape.*heads"),
        (lambda x, w: mamba_ssm.mamba_inner_fn(x, w, None, w, w, w, None, w), r"expected \(3, 1, K\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 6, 5), torch.ones(6, 4))


def assert_same_as(peer_module, ours, *arguments, **options):
    """Compare signatures, results, and what the call left in its arguments."""
    theirs = getattr(pytest.importorskip(peer_module), ours.__name__)
    names = [[(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)]
    assert names[0] == names[1]
    copies = [[x.clone() if torch.is_tensor(x) else x for x in arguments] for _ in range(2)]
    found, expected = (f(*copy, **options) for f, copy in zip((ours, theirs), copies, strict=True))
    tensors = [[x for x in copy if torch.is_tensor(x)] for copy in copies]
    torch.testing.assert_close((found, tensors[0]), (expected, tensors[1]), atol=2e-4, rtol=2e-4, check_stride=False)


@pytest.mark.gpu
def test_against_mamba_ssm():
    interface = "mamba_ssm.ops.selective_scan_interface"
    inputs = without(scan_inputs((2, 16, 700), "cuda", B=2, C=2), "initial_state")
    assert_same_as(interface, mamba_ssm.selective_scan_fn, *inputs.values(), True)
    assert_same_as(interface, mamba_ssm.mamba_inner_fn, **inner_arguments("cuda"))
    state, arguments, _, _ = one_token("cuda")
    update = "mamba_ssm.ops.triton.selective_state_update"
    arguments[3:5] = [matrix[:, 0] for matrix in arguments[3:5]]
    assert_same_as(update, mamba_ssm.selective_state_update, state, *arguments, torch.tensor([2, -1, 0]).cuda().int())


@pytest.mark.gpu
def test_against_causal_conv1d():
    x, weight, bias, activation, state = conv_inputs((2, 16, 40), "cuda", layout="channel_last").values()
    state, seq_idx = state.mT.contiguous().mT, (torch.arange(40) // 7 % 5 - 1).cuda().int().repeat(2, 1)
    same = (causal_conv1d.causal_conv1d_fn, x, weight, bias)
    assert_same_as("causal_conv1d", *same, None, state, True, None, activation)
    assert_same_as("causal_conv1d", *same, seq_idx, activation=activation)
    seen, rows = torch.tensor([[4, 11], [2, -1]]).cuda().int()
    for options in ((None, None), (seen, None), (seen, rows)):
        cache = torch.randn(2 if options[1] is None else 3, 16, 6).cuda()
        assert_same_as(
            "causal_conv1d", causal_conv1d.causal_conv1d_update, x[..., :3], cache, weight, bias, "silu", *options
        )
