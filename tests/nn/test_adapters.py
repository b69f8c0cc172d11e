"""LoRA in a fused MLP, against peft's own layers in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ridgeline
from ridgeline import nvfp4
from ridgeline.nn import GatedMLP, adapters
from ridgeline.ops.mlp import low_rank
from tests.common import assert_accurate, skip_if_emulated
from tests.quantization.models import TOKENS, make

peft = pytest.importorskip("peft")
LAYERS = ("gate_proj", "up_proj", "down_proj")


def adapt(module, targets=LAYERS, name="default", **options):
    config = peft.LoraConfig(
        **{"r": 5, "lora_alpha": 8, "init_lora_weights": False} | options, target_modules=list(targets)
    )
    return peft.inject_adapter_in_model(config, module, name)


def by_layers(mlp, x):
    return mlp.down_proj(torch.nn.functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def both_passes(function, mlp, x, dy):
    y = function(mlp, x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, [x, *(each for each in mlp.parameters() if each.requires_grad)], dy)


@pytest.fixture
def fused(monkeypatch):
    calls, mlp = [], low_rank.mlp
    monkeypatch.setattr(low_rank, "mlp", lambda *given: calls.append(1) or mlp(*given))
    return calls


def check(device, dtype, rows, targets=LAYERS, packed=False, **options):
    torch.manual_seed(0)
    mlp = GatedMLP(64, 144, **options).to(dtype).requires_grad_(False)
    if packed:
        nvfp4.quantize_model(mlp)
        mlp.other = torch.nn.Parameter(torch.zeros(1), False)  # peft needs one
    adapt(mlp, targets)
    for parameter in mlp.parameters():
        parameter.data = parameter.data.to(dtype)
    x, dy = torch.randn(2, 2, rows, 64).to(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RIDGELINE_STRICT", "0")
        exact = both_passes(by_layers, copy.deepcopy(mlp).double(), x.double(), dy.double())
    mlp, x, dy = mlp.to(device), x.to(device), dy.to(device)
    found = both_passes(GatedMLP.forward, mlp, x, dy)
    for each in zip(found, exact, both_passes(by_layers, mlp, x, dy), strict=True):
        assert_accurate(*(tensor.cpu() for tensor in each))


@settings(max_examples=max(settings().max_examples // 2, 1))
@given(
    rows=st.sampled_from([1, 9, 40, 150]),
    targets=st.sets(st.sampled_from(LAYERS), min_size=1),
    packed=st.booleans(),
    bias=st.booleans(),
    recompute=st.booleans(),
)
def test_each_option_on_its_own(real_device, monkeypatch, fused, rows, targets, packed, bias, recompute):
    monkeypatch.setattr(low_rank, "_COPYING_ROWS", 32)
    monkeypatch.setattr(low_rank, "_CHUNK_ROWS", 128)
    fused.clear()
    check(real_device, torch.float32, rows, sorted(targets), packed, bias=bias, recompute=recompute)
    assert fused == [1]


@pytest.mark.parametrize(("rows", "packed"), [(600, False), (600, True), (100, False)])
def test_16_bits(device, recwarn, rows, packed):
    if packed:
        skip_if_emulated(device)
    check(device, torch.bfloat16, rows, packed=packed)


def test_an_update_below_the_weights_rounding_is_kept():
    mlp, x = GatedMLP(64, 144).bfloat16().requires_grad_(False), torch.randn(2048, 64).bfloat16()
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight.fill_(1)[:, 1::2] = -1
    x[:, 1::2] = x[:, ::2]  # so the frozen weights give exactly 0
    adapt(mlp, LAYERS[:2], lora_alpha=0.01)
    assert_accurate(mlp(x), by_layers(copy.deepcopy(mlp).double(), x.double()), by_layers(mlp, x))


@pytest.mark.parametrize(
    ("options", "change", "is_fused"),
    [
        (
            {},
            lambda mlp: [getattr(adapt(mlp, LAYERS[1:], "other"), n).set_adapter(["default", "other"]) for n in LAYERS],
            True,
        ),
        ({}, lambda mlp: mlp.up_proj.enable_adapters(False), True),
        ({}, lambda mlp: mlp.up_proj.merge(), True),
        ({}, lambda mlp: (mlp.up_proj.merge(), mlp.up_proj.enable_adapters(False)), False),
        ({"use_rslora": True}, lambda mlp: None, True),
        ({"lora_dropout": 0.5}, lambda mlp: mlp.eval(), True),
        ({"lora_dropout": 0.5}, lambda mlp: mlp.train(), False),
        ({"use_dora": True}, lambda mlp: None, False),
        ({"lora_bias": True}, lambda mlp: None, False),
        ({}, lambda mlp: mlp.up_proj.base_layer.requires_grad_(True), False),
        ({}, lambda mlp: mlp.up_proj.lora_A.default.register_forward_hook(lambda _, __, y: -y), False),
        ({}, lambda mlp: mlp.up_proj.register_forward_hook(lambda _, __, y: -y), False),
    ],
)
def test_peft_s_states_are_honoured(fused, recwarn, options, change, is_fused):
    mlp, x = adapt(GatedMLP(64, 144, bias=True), **options), torch.randn(7, 64)
    change(mlp)
    for own, theirs in (
        (GatedMLP.forward, by_layers),
        (lambda m, x: adapters.linear(m.up_proj, x), lambda m, x: m.up_proj(x)),
    ):
        found = [(torch.manual_seed(1), function(copy.deepcopy(mlp), x))[1] for function in (own, theirs)]
        torch.testing.assert_close(*found)
    assert len(fused) == is_fused


@pytest.mark.parametrize("kind", ["Llama", "Phi3"])
@pytest.mark.parametrize("autocast", [False, True])
def test_transformers_models(real_device, fused, kind, autocast):
    stock = peft.get_peft_model(
        make(kind, eos_token_id=1), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    model, tokens, found = copy.deepcopy(stock.to(real_device)), TOKENS.to(real_device), []
    assert list(ridgeline.accelerate(model).replaced.values()) == ["fused MLP, silu"] * 2
    for each in (model, stock):
        with torch.autocast(real_device.type, torch.bfloat16, autocast):
            loss = each(tokens, labels=tokens).loss
        gradients = torch.autograd.grad(loss, [weight for weight in each.parameters() if weight.requires_grad])
        found.append(torch.cat([gradient.flatten() for gradient in gradients]))
    assert len(fused) == 2
    assert (found[0] - found[1]).norm() < (0.05 if autocast else 1e-4) * found[1].norm()


def test_checkpointing_does_not_run_the_last_gemm_again(monkeypatch):
    mlp, (x, dy), runs, forward = adapt(GatedMLP(64, 144)), torch.randn(2, 7, 64), [], low_rank._SecondHalf.forward
    expected = both_passes(by_layers, mlp, x, dy)
    monkeypatch.setattr(low_rank._SecondHalf, "forward", lambda *given: runs.append(1) or forward(*given))
    found = both_passes(lambda *given: torch.utils.checkpoint.checkpoint(*given, use_reentrant=False), mlp, x, dy)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert runs == [1]
