"""nn.NVFP4Linear and quantize_model."""

import copy
import io

import pytest
import torch
from torch import nn

import ridgeline
from ridgeline import nvfp4
from ridgeline.nn import NVFP4Linear
from tests.ops.nvfp4.common import random_weight
from tests.quantization import models
from tests.quantization.models import LAYER, TOKENS, logits, quantised_layers


def expanded(model, original):
    for name, layer in quantised_layers(model).items():
        original.get_submodule(name).weight.data = layer.weight.dequantize(original.dtype)
    return original


def test_the_state_dict_s_keys_are_released():
    found = {key: (tuple(t.shape), t.dtype) for key, t in NVFP4Linear(32, 5).state_dict().items()}
    assert found == {
        "bias": ((5,), torch.float32),
        "codes": ((5, 16), torch.uint8),
        "scales": ((5, 2), torch.uint8),
        "global_scale": ((), torch.float32),
    }


@pytest.mark.parametrize(
    "cast", [nn.Module.half, nn.Module.double, lambda m: m.to(torch.bfloat16), lambda m: m.type(torch.half)]
)
def test_scales_survive_a_cast(real_device, cast):
    weight = random_weight(5, 32, "cpu", per_row=True)
    layer = cast(nn.Sequential(NVFP4Linear.from_weight(weight, torch.ones(5)))).to(real_device)[0]
    assert layer.bias.dtype != torch.float32
    assert layer.weight.device == real_device
    assert torch.equal(layer.weight.to("cpu").dequantize(), weight.dequantize())


@pytest.mark.parametrize("per_row", [False, True])
def test_copies_and_saved_layers_compute_the_same(real_device, per_row):
    layer = NVFP4Linear.from_weight(random_weight(5, 32, real_device, per_row), torch.randn(5, device=real_device))
    x = torch.randn(3, 32, device=real_device)

    def reloaded(value, **options):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), **options)

    fresh = NVFP4Linear(32, 5, device="meta").to_empty(device=real_device)
    fresh.load_state_dict(reloaded(layer.state_dict()) | {"scales": layer.weight.scales})
    rebuilt = NVFP4Linear.from_weight(reloaded(layer.weight), layer.bias)
    for other in (copy.deepcopy(layer), reloaded(layer, weights_only=False), fresh, rebuilt):
        assert torch.equal(other(x), nvfp4.linear(x, layer.weight, layer.bias))
    with pytest.raises(TypeError, match=r"global_scale has dtype torch\.float16"):
        fresh.load_state_dict(layer.state_dict() | {"global_scale": layer.global_scale.half()})


def test_a_model_is_quantised_in_place_and_keeps_one_copy(real_device):
    original = models.make(tie_word_embeddings=True, mlp_bias=True).to(real_device)
    model, heard = copy.deepcopy(original), []
    model.get_submodule(LAYER).register_forward_hook(lambda *_: heard.append("hook"))
    report = nvfp4.quantize_model(model, progress=lambda *step: heard.append(step))
    assert report.left == {"model.embed_tokens": "an embedding", "lm_head": "the output head"}
    assert list(report.replaced) == list(quantised_layers(model))
    assert [p.shape for p in model.parameters() if p.dim() > 1] == [(96, 64)]
    searched = nvfp4.quantize(original.get_submodule(LAYER).weight, search=True)
    assert torch.equal(model.get_submodule(LAYER).weight.dequantize(), searched.dequantize())
    torch.testing.assert_close(logits(model), logits(expanded(model, original)), rtol=1e-4, atol=1e-4)
    assert heard[-2:] == [(LAYER, 13, 14), "hook"]
    assert nvfp4.quantize_model(model) == report


def test_what_is_left_is_reported():
    layers = {name: nn.Linear(32, 32) for name in ("plain", "dt_proj", "head", "tied", "twin", "mine", "patched")}
    layers |= {"odd": nn.Linear(232, 4), "absent": nn.Linear(16, 4, device="meta")}
    layers["normed"] = nn.utils.parametrizations.weight_norm(nn.Linear(16, 4))
    layers["moe"] = nn.ModuleDict({"gate": nn.Linear(16, 2), "experts": nn.ModuleList([nn.Linear(16, 16)])})
    layers["twin"].weight, layers["patched"].forward = layers["tied"].weight, abs
    report = nvfp4.quantize_model(nn.ModuleDict(layers), skip=["m?ne"])
    assert list(report.replaced) == ["plain", "moe.experts.0"]
    assert (
        report.left.items()
        >= {
            "dt_proj": "its parent reads its weight directly",
            "head": "the output head",
            "twin": "its weight is tied to another module's",
            "mine": "skipped on request",
            "patched": "something else has replaced its forward",
            "odd": "232 inputs are not a multiple of 16",
            "absent": "its weight is not in memory",
            "normed": "ParametrizedLinear: not a plain nn.Linear",
            "moe.gate": "a router of experts",
        }.items()
    )
    with pytest.raises(ValueError, match="skip has 'plian', which matches no linear layer"):
        nvfp4.quantize_model(nn.ModuleDict(layers), skip="plian")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused_before_any_change(real_device, bad):
    model = models.make().to(real_device)
    model.get_submodule(LAYER).weight.data[5, 7] = bad
    with pytest.raises(ValueError, match=f"{LAYER}.weight holds a NaN or an infinity"):
        nvfp4.quantize_model(model)
    assert not quantised_layers(model)


def test_beneath_the_hooks_of_a_device_map():
    hooks, layer = pytest.importorskip("accelerate.hooks"), nn.Linear(32, 4)
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook(execution_device="cpu"))
    nvfp4.quantize_model(layer)
    assert torch.equal(layer(torch.ones(32)), nvfp4.linear(torch.ones(32), layer.weight, layer.bias))


@pytest.mark.parametrize("prepare", [ridgeline.restore, ridgeline.accelerate])
def test_a_mamba(real_device, prepare):
    original = models.make("Mamba", intermediate_size=128, time_step_rank=16).to(real_device)
    model = copy.deepcopy(original)
    prepare(model)
    assert {name.rpartition(".")[2] for name in nvfp4.quantize_model(model).replaced} == {
        "in_proj",
        "x_proj",
        "out_proj",
    }
    torch.testing.assert_close(logits(model), logits(expanded(model, original)), rtol=1e-3, atol=1e-3)


def test_adapters_train_as_on_the_expanded_weights(real_device):
    peft, original = pytest.importorskip("peft"), models.make().to(real_device)
    model, tokens, gradients = copy.deepcopy(original), TOKENS.to(real_device), []
    nvfp4.quantize_model(model)
    for base in (expanded(model, original), model):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        tuned(tokens, labels=tokens).loss.backward()
        gradients.append({name: p.grad for name, p in tuned.named_parameters() if p.requires_grad})
    assert len(gradients[0]) == 28
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
def test_generation_under_compile_with_cuda_graphs():
    torch.compiler.reset()
    model = models.make().cuda()
    nvfp4.quantize_model(model)
    options = {"input_ids": TOKENS[1:].cuda(), "max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    expected, config = model.generate(**options), models.transformers.CompileConfig(fullgraph=True)
    assert torch.equal(model.generate(**options, cache_implementation="static", compile_config=config), expected)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
