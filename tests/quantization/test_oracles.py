"""Bytes and checkpoints against ModelOpt, compressed-tensors and torchao."""

import copy
import json

import pytest
import torch

from ridgeline import nvfp4
from tests.quantization import models
from tests.quantization.models import logits, quantised_layers, transformers

pytestmark = pytest.mark.filterwarnings("ignore")


def by_modelopt(w):
    kind = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    found, scales, multiplier = kind.quantize(w, 16)
    return found._quantized_data, scales, multiplier


def by_torchao(w):
    module = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    found = module.NVFP4Tensor.to_nvfp4(w, per_tensor_scale=module.per_tensor_amax_to_scale(w.abs().max()))
    return found.qdata, found.scale, found.per_tensor_scale


@pytest.mark.parametrize("oracle", [by_modelopt, by_torchao])
def test_the_same_bytes(device, oracle):
    w = torch.randn(256, 512)
    found, (codes, scales, multiplier) = nvfp4.quantize(w.to(device)).to("cpu"), oracle(w)
    assert torch.equal(found.codes, codes)
    assert torch.equal(found.scales.view(torch.uint8), scales.view(torch.uint8))
    assert torch.equal(found.global_scale, multiplier)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ties_in_16_bit_data_fall_as_in_modelopt(device, dtype):
    w = torch.randn(256, 512).to(dtype)
    w[0, 0] = 7  # a factor of 2688, which makes exact ties common
    assert torch.equal(nvfp4.quantize(w.to(device)).codes.cpu(), by_modelopt(w)[0])


def test_swizzled_scales_are_torchao_s():
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    scales = nvfp4.quantize(torch.randn(232, 464)).scales.view(torch.uint8)
    assert torch.equal(nvfp4.swizzle_scales(scales), to_blocked(scales).flatten())


def assert_holds(model, original):
    """Its layers have the bytes that Ridgeline gives the original's, and it computes what they stand for."""
    for name, layer in quantised_layers(model).items():
        dense = original.get_submodule(name).weight
        own = nvfp4.quantize(dense)
        assert torch.equal(layer.codes, own.codes), name
        assert torch.equal(layer.scales, own.scales.view(torch.uint8)), name
        dense.data = own.dequantize()
    torch.testing.assert_close(logits(model), logits(original), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("preset", "shard_size"), [("NVFP4A16", "1GB"), ("NVFP4", "20KB")])
def test_a_checkpoint_of_compressed_tensors(tmp_path, preset, shard_size):
    original = models.make(tie_word_embeddings=True, attention_bias=True)
    expected = models.write_with_compressed_tensors(
        copy.deepcopy(original), tmp_path, preset, max_shard_size=shard_size
    )
    model = nvfp4.load_model(tmp_path)
    assert quantised_layers(model).keys() == expected.keys()
    for name, weight in expected.items():
        torch.testing.assert_close(model.get_submodule(name).weight.dequantize(), weight)
    assert_holds(model, original)


def test_a_checkpoint_whose_names_transformers_has_changed(tmp_path):
    vision = {key: value for key, value in models.SIZES.items() if key != "vocab_size"} | {"image_size": 32}
    config = transformers.Gemma3Config(
        text_config=models.SIZES | {"head_dim": 16}, vision_config=vision, mm_tokens_per_image=4
    )
    original = transformers.Gemma3ForConditionalGeneration(config).eval()
    models.write_with_compressed_tensors(copy.deepcopy(original), tmp_path)
    assert b'"language_model.model.layers.0' in (tmp_path / "model.safetensors").read_bytes()
    model = nvfp4.load_model(tmp_path)
    assert "model.language_model.layers.0.mlp.up_proj" in quantised_layers(model)
    assert_holds(model, original)
    nvfp4.quantize_model(original, rotation=16)
    nvfp4.save_model(original, tmp_path)
    assert torch.equal(logits(nvfp4.load_model(tmp_path)), logits(original))


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_checkpoint_of_modelopt(tmp_path, shard_size):
    original = models.make()
    models.write_with_modelopt(copy.deepcopy(original), tmp_path, "*layers.0.mlp*", max_shard_size=shard_size)
    model = nvfp4.load_model(tmp_path)
    assert [name for name in quantised_layers(model) if "mlp" in name] == [
        f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")
    ]
    # It gives q, k and v one global scale, and gate and up another, so only the others have Ridgeline's bytes.
    for name, layer in quantised_layers(model).items():
        dense, weight = original.get_submodule(name).weight, layer.weight
        expected = nvfp4.quantize(
            dense, global_scale=None if name.endswith(("o_proj", "down_proj")) else weight.global_scale
        )
        dense.data = expected.dequantize()
        assert torch.equal(weight.dequantize(), dense), name
    torch.testing.assert_close(logits(model), logits(original), rtol=1e-4, atol=1e-4)

    # Older versions describe the scheme only in a file of its own.
    models.edit_json(tmp_path / "config.json", lambda config: config.pop("quantization_config"))
    assert json.loads((tmp_path / "hf_quant_config.json").read_text())["producer"]["name"] == "modelopt"
    assert torch.equal(logits(nvfp4.load_model(tmp_path)), logits(model))


@pytest.mark.parametrize("max_shard_bytes", [10**9, 20000])
def test_transformers_loads_what_ridgeline_saves(tmp_path, max_shard_bytes):
    pytest.importorskip("compressed_tensors")
    model = models.make(dtype=torch.bfloat16, tie_word_embeddings=True, attention_bias=True)
    nvfp4.quantize_model(model, skip=["layers.0.self_attn"])
    nvfp4.save_model(model, tmp_path, max_shard_bytes=max_shard_bytes)
    other, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert (logits(other) - logits(model)).norm() < 0.03 * logits(model).norm()
    for name, layer in quantised_layers(model).items():
        torch.testing.assert_close(other.get_submodule(name).weight, layer.weight.dequantize(torch.bfloat16))
