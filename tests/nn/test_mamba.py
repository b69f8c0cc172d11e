"""nn.MambaMixer, with transformers' mixer as the oracle."""

import pytest
import torch

from ridgeline.nn import MambaMixer, recomputing
from ridgeline.ops.mamba import api
from tests.common import assert_accurate

KEYS = [
    "A_log",
    "D",
    "in_proj.weight",
    "conv1d.weight",
    "conv1d.bias",
    "x_proj.weight",
    "dt_proj.weight",
    "dt_proj.bias",
    "out_proj.weight",
]


@pytest.fixture
def mixer(device):
    return MambaMixer(16, bias=True, device=device).requires_grad_(False)


def test_the_state_dict_and_the_start():
    mixer = MambaMixer(40, dtype=torch.bfloat16)
    assert list(mixer.state_dict()) == KEYS
    assert (mixer.A_log.dtype, mixer.D.dtype, mixer.x_proj.weight.shape) == (torch.float32, torch.float32, (35, 80))
    assert mixer.A_log[7].exp().tolist() == pytest.approx(range(1, 17))
    steps = torch.nn.functional.softplus(mixer.dt_proj.bias.float())
    assert 0.00095 < steps.min() < 0.002 and 0.05 < steps.max() < 0.105


def test_it_loads_and_matches_transformers(mixer, device):
    modeling = pytest.importorskip("transformers.models.mamba.modeling_mamba")
    config = modeling.MambaConfig(hidden_size=16, use_bias=True, num_hidden_layers=1)
    oracle, x = modeling.MambaMixer(config, 0).eval(), torch.randn(2, 70, 16)
    mixer.load_state_dict(oracle.state_dict())
    found, expected = mixer.requires_grad_()(x.to(device)), oracle(x)
    assert_accurate(found.cpu(), expected.double())
    for y in (found, expected):
        y.square().sum().backward()
    for name, parameter in oracle.named_parameters():
        assert_accurate(mixer.get_parameter(name).grad.cpu(), parameter.grad.double(), name=name)


def test_chunks_then_steps_equal_one_pass(mixer, device):
    x = torch.randn(2, 30, 16).to(device)
    expected, final = mixer(x, return_final_state=True)
    state, ys = mixer.zero_state(2), []
    for chunk in x[:, :27].split([2, 25], 1):
        y, state = mixer(chunk, initial_state=state, return_final_state=True)
        ys.append(y)
    ys += [mixer.step(token, state)[:, None] for token in x[:, 27:].unbind(1)]
    for found, exact in zip((torch.cat(ys, 1), *state), (expected, *final), strict=True):
        assert_accurate(found, exact.double())


def test_packing_and_left_padding_change_nothing(mixer, device):
    x = torch.randn(1, 30, 16).to(device)
    alone = mixer(x[:, 9:]).double()
    assert_accurate(mixer(x, cu_seqlens=torch.tensor([0, 9, 30], device=device))[:, 9:], alone)
    x[:, :9] = torch.nan
    assert_accurate(mixer(x, padding_mask=torch.arange(30, device=device)[None] >= 9)[:, 9:], alone)


def test_packed_gradients_equal_those_of_separate_calls(mixer, device):
    x, lengths = torch.randn(1, 150, 16).to(device), [0, 1, 140, 0, 1, 2, 6, 0]
    bounds = torch.tensor([0, *lengths]).cumsum(0).to(device)
    leaves = [x.requires_grad_(), *mixer.requires_grad_().parameters()]
    ys = mixer(x, cu_seqlens=bounds), torch.cat([mixer(part) for part in x.split(lengths, 1)], 1)
    for found, expected in zip(*((y, *torch.autograd.grad(y.square().sum(), leaves)) for y in ys), strict=True):
        assert_accurate(found, expected.double())


def test_a_refused_step_changes_no_state(mixer, device):
    conv, scan = mixer.zero_state(2)
    with pytest.raises(ValueError, match="the scan state has shape"):
        mixer.step(torch.ones(2, 16, device=device), (conv, scan[:1]))
    assert not conv.any()


def test_compiled_training(real_device):
    torch.compiler.reset()
    mixer, x = MambaMixer(16, device=real_device), torch.randn(2, 70, 16, device=real_device)
    compiled = torch.compile(mixer, fullgraph=True, dynamic=True, backend="aot_eager")
    found, expected = (torch.autograd.grad(f(x).square().sum(), list(mixer.parameters())) for f in (compiled, mixer))
    for a, b in zip(found, expected, strict=True):
        assert_accurate(a, b.double())


def test_a_large_projection_is_all_that_training_keeps(real_device, monkeypatch):
    mixer, x = MambaMixer(16, device=real_device), torch.randn(2, 70, 16, device=real_device, requires_grad=True)
    expected, scans = torch.autograd.grad(mixer(x), [x, *mixer.parameters()], x), []
    monkeypatch.setattr(recomputing, "_LEAST_VALUES", 2 * 70 * 64)
    monkeypatch.setattr(
        api, "selective_scan", lambda *a, scan=api.selective_scan, **k: scans.append(1) or scan(*a, **k)
    )

    def count_scans(run):
        scans.clear()
        assert all(map(torch.equal, torch.autograd.grad(run(x), [x, *mixer.parameters()], x), expected))
        return len(scans)

    assert count_scans(mixer) == 2
    assert count_scans(lambda x: torch.utils.checkpoint.checkpoint(mixer, x, use_reentrant=False)) == 2
    mixer.x_proj.register_forward_hook(lambda *_: None)
    assert count_scans(mixer) == 1


def test_a_second_run_has_the_weights_of_the_first(monkeypatch):
    (mixer, other), x = (MambaMixer(16), MambaMixer(16)), torch.randn(2, 9, 16)
    expected = torch.autograd.grad(other(x), list(other.parameters()), x)
    monkeypatch.setattr(recomputing, "_LEAST_VALUES", 1)
    y = torch.func.functional_call(mixer, dict(other.named_parameters()), x)
    torch.testing.assert_close(torch.autograd.grad(y, list(other.parameters()), x), expected)
    y = other(x)
    other.out_proj.requires_grad_(False)
    torch.testing.assert_close(torch.autograd.grad(y, other.A_log, x)[0], expected[0])
    y = other(x)
    other.reset_parameters()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward(x)
