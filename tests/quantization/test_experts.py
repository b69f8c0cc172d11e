"""Mixtures of experts from quantising to the checkpoint and back to dense weights."""

import copy
import pickle

import pytest
import torch

from ridgeline import nvfp4
from ridgeline.integrations import experts
from ridgeline.nn import NVFP4Experts
from ridgeline.quantization import rounding
from tests.quantization import models
from tests.quantization.models import logits, safetensors

pytestmark = pytest.mark.filterwarnings("ignore::ridgeline.nvfp4.CheckpointWarning")
PUBLISHED = {
    "Mixtral": "model.layers.1.block_sparse_moe.experts.3.w2",
    "NemotronH": "backbone.layers.1.mixer.experts.3.down_proj",
    "Llama4Text": "model.layers.1.feed_forward.experts.3.down_proj",
}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", models.MIXTURES)
def test_each_architecture(real_device, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(rounding, "_EXPERT_VALUES", 3 * 2 * 48 * 64)
    model = models.mixture(kind).to(real_device)
    original = copy.deepcopy(model)
    report = nvfp4.quantize_model(model)
    stacked = {name: module for name, module in original.named_modules() if experts.is_dense(module)}
    assert stacked and all(report.replaced[name] == "NVFP4 experts" for name in stacked)
    assert "a router of experts" in report.left.values() and report.converted_share > 0.75
    assert sum(report.parameters.values()) == sum(parameter.numel() for parameter in original.parameters())
    for name, module in stacked.items():
        for layer, dense in experts.matrices(module).items():
            found = model.get_submodule(name).matrix(layer).dequantize()
            assert ((found - dense).norm(dim=(1, 2)) < 0.1 * dense.norm(dim=(1, 2))).all()

    model.save_pretrained(tmp_path)
    key = PUBLISHED.get(kind, "model.layers.1.mlp.experts.3.down_proj")
    assert f"{key}.weight_packed" in safetensors.load_file(tmp_path / "model.safetensors")
    loaded = nvfp4.load_model(tmp_path, device=real_device)
    assert torch.equal(logits(loaded), logits(model))

    dense = pickle.loads(pickle.dumps(loaded))
    assert nvfp4.dequantize_model(dense).restored.keys() == report.replaced.keys()
    assert list(map(type, dense.modules())) == list(map(type, original.modules()))
    assert_close(logits(dense), logits(model))
    dense.save_pretrained(tmp_path / "dense")
    assert_close(logits(type(dense).from_pretrained(tmp_path / "dense")), logits(model))

    gradients = []
    for each in (model, dense):
        tokens, embeddings = models.TOKENS.to(real_device), each.get_input_embeddings().weight.requires_grad_()
        gradients += torch.autograd.grad(each(tokens, labels=tokens, use_cache=False).loss, embeddings)
    assert_close(*gradients)


@pytest.mark.parametrize("share_scales", [True, False])
def test_each_expert_has_a_global_scale_that_its_gate_and_up_share(share_scales):
    model = models.mixture("Qwen3Moe")
    module = model.model.layers[0].mlp.experts
    module.gate_up_proj.data[1] /= 100
    module.gate_up_proj.data[2] = 0
    dense = module.gate_up_proj.data[1].clone()
    nvfp4.quantize_model(model, share_scales=share_scales, search=False)
    assert torch.equal(module.gate_global_scale, module.up_global_scale) == share_scales
    assert not module.matrix("up").dequantize()[2].any()
    expected = nvfp4.quantize(dense if share_scales else dense[:48])
    assert torch.equal(module.gate_codes[1], expected.codes[:48])
    assert model.half().model.layers[0].mlp.experts.up_global_scale.dtype == torch.float32


def test_what_is_left_is_named_with_its_share():
    model = models.make("GptOss", num_local_experts=4, num_experts_per_tok=2, num_key_value_heads=2, head_dim=16)
    text = str(nvfp4.quantize_model(model, search=False))
    assert "2 x experts with biases or norms of their own (76.6%)\n      model.layers.0.mlp.experts" in text
    assert text.endswith("Quantised: 15.3% of 162,768 parameters")
    skipped = nvfp4.quantize_model(models.mixture("Mixtral"), skip=["layers.0.*.experts"], search=False)
    assert skipped.left["model.layers.0.mlp.experts"] == "skipped on request"


def test_a_nan_in_an_expert_changes_nothing():
    model = models.mixture("Mixtral")
    model.model.layers[1].mlp.experts.down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj holds a NaN"):
        nvfp4.quantize_model(model)
    assert not models.quantised_layers(model)


def test_the_module_by_itself():
    up, down = nvfp4.quantize(torch.randn(3, 32, 16)), nvfp4.quantize(torch.randn(3, 16, 32))
    module, routed = (
        NVFP4Experts(None, up, down, "relu2"),
        (torch.randn(2, 16), torch.tensor([[2], [0]]), torch.ones(2, 1)),
    )
    assert torch.equal(module(*routed), nvfp4.experts(*routed, None, up, down, "relu2"))
    assert list(module.state_dict()) == [
        f"{a}_{b}" for a in ("up", "down") for b in ("codes", "scales", "global_scale")
    ]
    with pytest.raises(ValueError, match="global scales that differ within an expert"):
        NVFP4Experts(None, nvfp4.NVFP4Tensor(up.codes, up.scales, torch.rand(3, 32)), down)
    with pytest.raises(ValueError, match="was never dense"):
        nvfp4.dequantize_model(module)
