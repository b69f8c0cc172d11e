"""nn.Mamba2Mixer, against its definition in float64."""

import copy

import pytest
import torch
from torch.nn.functional import linear, silu

from ridgeline.nn import Mamba2Mixer
from ridgeline.ops.mamba.reference import causal_conv1d
from ridgeline.ops.norm.reference import gated_rms_norm
from ridgeline.ops.ssd.reference import ssd
from tests.common import assert_accurate, assert_gradients, saved_bytes

KEYS = ["dt_bias", "A_log", "D", "in_proj.weight", "conv1d.weight", "conv1d.bias", "norm.weight", "out_proj.weight"]
OPTIONS = [
    {},
    {"ngroups": 2, "norm_before_gate": True, "bias": True, "conv_bias": False},
    {"d_ssm": 32, "D_has_hdim": True, "dt_limit": (0.01, 0.05)},
    {"rmsnorm": False},
]


def make(device, dtype=torch.float32, headdim=8, **options):
    mixer = Mamba2Mixer(32, 16, headdim=headdim, **options, device=device, dtype=dtype)
    for name in ("D", "norm.weight")[: 1 + mixer.rmsnorm]:
        torch.nn.init.normal_(mixer.get_parameter(name))
    return mixer


def definition(m, hidden, dtype):
    def project(layer, x):
        return linear(x.to(dtype), layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype))

    rest, side = m.d_inner - m.d_ssm, m.ngroups * m.d_state
    gate, up, z, x, dt = project(m.in_proj, hidden).split([rest, rest, m.d_ssm, m.d_ssm + 2 * side, m.nheads], 2)
    x = causal_conv1d(x.mT, m.conv1d.weight[:, 0], m.conv1d.bias, "silu", dtype=dtype)[0].mT
    x, B, C = x.split([m.d_ssm, side, side], 2)
    x, B, C = x.unflatten(2, (m.nheads, -1)), B.unflatten(2, (m.ngroups, -1)), C.unflatten(2, (m.ngroups, -1))
    A = -m.A_log.to(torch.promote_types(dtype, torch.float32)).exp()
    y = ssd(x, dt, A, B, C, m.D.view(m.nheads, -1), None, m.dt_bias, True, m.dt_limit, dtype=dtype)[0].flatten(2)
    if m.rmsnorm:
        y = gated_rms_norm(y, z, m.norm.weight, 1e-5, m.d_ssm // m.ngroups, m.norm.norm_before_gate, dtype)
    return project(m.out_proj, torch.cat([silu(gate) * up, y if m.rmsnorm else y * silu(z)], 2))


def check(mixer, x, run):
    assert_accurate(run(), definition(mixer, x, torch.float64), definition(mixer, x, x.dtype))
    assert_gradients(lambda: [run()], lambda dtype: [definition(mixer, x, dtype)], [x, *mixer.parameters()])


def test_the_state_dict_and_the_start():
    mixer = Mamba2Mixer(512, headdim=8, dtype=torch.bfloat16)
    assert list(mixer.state_dict()) == KEYS
    assert mixer.A_log.dtype == mixer.D.dtype == mixer.dt_bias.dtype == torch.float32
    rates, steps = mixer.A_log.exp(), torch.nn.functional.softplus(mixer.dt_bias)
    assert 1 <= rates.min() < 2 and 15 < rates.max() <= 16
    assert 0.00099 < steps.min() < 0.002 and 0.05 < steps.max() < 0.101


@pytest.mark.parametrize("options", OPTIONS)
def test_both_passes(real_device, options):
    mixer, x = make(real_device, **options), torch.randn(2, 70, 32, device=real_device)
    check(mixer, x, lambda: mixer(x))


@pytest.mark.parametrize("headdim", [8, 64], ids=["aligned projection", "odd projection"])
def test_kernels_write_their_gradients_side_by_side(kernel_device, headdim):
    mixer = make(kernel_device, torch.bfloat16, headdim)
    x, leaves = torch.randn(1, 150, 32).to(kernel_device, torch.bfloat16).requires_grad_(), list(mixer.parameters())
    packing = {"cu_seqlens": torch.tensor([0, 70, 150], device=kernel_device)}
    one_node, separate = mixer(x, **packing), mixer(x, **packing, return_final_state=True)[0]
    assert torch.equal(one_node, separate)
    for pair in zip(*(torch.autograd.grad(y, [x, *leaves], x) for y in (one_node, separate)), strict=True):
        assert (pair[0] - pair[1]).norm() <= 0.01 * pair[1].norm()


@pytest.mark.parametrize(("batch", "length"), [(3, 1), (2, 2), (0, 5), (2, 0)])
def test_one_node_on_the_shortest_inputs(real_device, batch, length):
    mixer, x = make(real_device), torch.randn(batch, length, 32, device=real_device, requires_grad=True)
    outputs = mixer(x), mixer(x, return_final_state=True)[0]
    found = [torch.autograd.grad(y, [x, *mixer.parameters()], x, materialize_grads=True) for y in outputs]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_training_keeps_only_the_input_the_projection_and_the_scan(real_device):
    mixer, x = make(real_device), torch.randn(1, 500, 32, device=real_device, requires_grad=True)
    assert saved_bytes(lambda: mixer(x), mixer) <= 4 * 500 * (32 + mixer.in_proj.out_features + 64) + 1000


def test_autocast_hooks_and_frozen_layers(real_device):
    mixer, x, seen = make(real_device), torch.randn(2, 70, 32, device=real_device), []

    def gradients():
        with torch.autocast(real_device.type, torch.bfloat16):
            y = mixer(x)
        return torch.autograd.grad(y, [mixer.A_log, mixer.in_proj.weight], x.bfloat16())

    found = [gradients()]
    mixer.out_proj.requires_grad_(False)
    found.append(gradients())
    for layer in (mixer.out_proj, mixer.norm):
        layer.register_forward_hook(lambda layer, *_: seen.append(layer))
        found.append(gradients())
    assert seen == [mixer.out_proj, mixer.norm, mixer.out_proj]
    for each in found[1:]:
        torch.testing.assert_close(each, found[0], rtol=0.02, atol=0.02)


def test_second_derivatives_checkpointing_and_compile():
    mixer = Mamba2Mixer(4, 2, headdim=4, dtype=torch.float64)
    x = torch.randn(1, 5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(mixer, x, fast_mode=True)
    compiled = torch.compile(mixer, fullgraph=True, dynamic=True, backend="aot_eager")
    outputs = mixer(x), compiled(x), torch.utils.checkpoint.checkpoint(mixer, x, use_reentrant=False)
    eager, *others = (torch.autograd.grad(y, [x, *mixer.parameters()], x) for y in outputs)
    torch.testing.assert_close(others, [eager, eager])


@pytest.mark.parametrize("options", OPTIONS)
@torch.no_grad()
def test_padding_chunks_and_steps_equal_one_pass(real_device, options):
    mixer, x = make(real_device, **options), torch.randn(2, 30, 32, device=real_device)
    padded, mask = torch.cat([x[:, 9:12], x[:, :2]], 1), torch.tensor([[0, 0, 0, 1, 1]] * 2, device=real_device)
    first, state = mixer(padded, initial_state=mixer.zero_state(2), return_final_state=True, padding_mask=mask)
    second, state = mixer(x[:, 2:27], initial_state=state, return_final_state=True)
    steps = [mixer.step(token, state)[:, None] for token in x[:, 27:].unbind(1)]
    assert_accurate(torch.cat([first[:, 3:], second, *steps], 1), definition(mixer, x, torch.float64))


def test_it_loads_transformers_mixer():
    modeling = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    config = modeling.Mamba2Config(hidden_size=32, num_heads=8, head_dim=8, state_size=16, n_groups=1, chunk_size=16)
    oracle, mixer, x = modeling.Mamba2Mixer(config, 0).eval(), make("cpu"), torch.randn(2, 70, 32)
    mixer.load_state_dict(oracle.state_dict())
    assert_accurate(mixer(x), oracle(x).double())


def test_bad_input_changes_no_state():
    with pytest.raises(ValueError, match=r"width is 80, expected a multiple of headdim \* ngroups = 64"):
        Mamba2Mixer(40)
    mixer = make("cpu")
    state = mixer.zero_state(2)._replace(scan=torch.zeros(2, 8, 8, 4))
    before = copy.deepcopy(state)
    with pytest.raises(ValueError, match=r"expected \(batch, heads, headdim, d_state\)"):
        mixer.step(torch.ones(2, 32), state)
    torch.testing.assert_close(state, before)
