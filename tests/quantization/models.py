"""Small transformers models, and their checkpoints as other libraries write them."""

import json

import pytest
import torch

from ridgeline.nn import NVFP4Linear

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
TOKENS = torch.arange(24).view(2, 12) * 7 % 96
LAYER = "model.layers.1.mlp.down_proj"
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}


def make(kind="Llama", dtype=torch.float32, **changes):
    config = getattr(transformers, f"{kind}Config")(**SIZES | {"initializer_range": 0.1, "pad_token_id": 0} | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def quantised_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, NVFP4Linear)}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, changes):
    tensors = {key: tensor.clone() for key, tensor in safetensors.load_file(folder / "model.safetensors").items()}
    kept = {key: tensor for key, tensor in (tensors | changes).items() if tensor is not None}
    safetensors.save_file(kept, folder / "model.safetensors")


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_with_compressed_tensors(model, folder, preset="NVFP4A16", **options):
    """Return the dense weights that the library quantised, as it dequantises them."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    expected = {}
    for name, layer in model.named_modules():
        if (scheme := getattr(layer, "quantization_scheme", None)) is not None:
            w, blocks = layer.weight.data, layer.weight.data.unflatten(1, (-1, 16))
            divisor = quantization.utils.generate_gparam(w.min(), w.max())
            scales, zeros = quantization.utils.calculate_qparams(
                blocks.amin(-1), blocks.amax(-1), scheme.weights, divisor
            )
            layer.weight_global_scale.data, layer.weight_scale.data = divisor, scales.to(layer.weight_scale.dtype)
            expected[name] = quantization.fake_quantize(w, scales, zeros, scheme.weights, global_scale=divisor)
    compressor = library.ModelCompressor.from_pretrained_model(model, quantization_format="nvfp4-pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder, **options)
    compressor.update_config(str(folder))
    return expected


def write_with_modelopt(model, folder, exclude, **options):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model.config.architectures = [type(model).__name__]
    recipe = quantization.W4A16_NVFP4_CFG
    recipe = recipe | {"quant_cfg": [*recipe["quant_cfg"], {"quantizer_name": exclude, "enable": False}]}
    export_hf_checkpoint(quantization.quantize(model, recipe), export_dir=folder, **options)


_SMALL = {"num_key_value_heads": 2, "moe_intermediate_size": 48, "num_experts_per_tok": 2}
_GROUPED = _SMALL | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_LINEAR = {f"linear_{kind}": 16 for kind in ("key_head_dim", "value_head_dim")}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 16}
MIXTURES = {
    "Qwen3Moe": _SMALL | {"num_experts": 4, "norm_topk_prob": True},
    "Qwen3Next": _SMALL
    | _LINEAR
    | {"num_experts": 4, "shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"]},
    "Mixtral": {"num_key_value_heads": 2, "num_local_experts": 4},
    "DeepseekV3": _GROUPED | _LATENT | {"num_key_value_heads": 4},
    "Glm4Moe": _GROUPED | {"head_dim": 16},
    "Llama4Text": {"num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 4, "intermediate_size_mlp": 64},
    "NemotronH": _SMALL
    | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32, "head_dim": 16}
    | {"layers_block_type": ["attention", "moe"]},
}


def mixture(kind, dtype=torch.float32, **changes):
    return make(kind, dtype, **MIXTURES[kind] | changes)


def vision(kind, dtype=torch.float32):
    text = SIZES | {"head_dim": 16, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
    tower = {key: value for key, value in SIZES.items() if key != "vocab_size"} | {"image_size": 32, "patch_size": 16}
    settings = {"text_config": text, "vision_config": tower}
    if kind == "Gemma3":
        settings["mm_tokens_per_image"] = 4
    elif kind == "Llama4":
        text |= MIXTURES["Llama4Text"]
        tower |= {"intermediate_size": 256, "vision_output_dim": 64, "projector_input_dim": 64}
        tower["projector_output_dim"] = 64
    elif kind.startswith("Qwen"):
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        text |= MIXTURES["Qwen3Moe"] if "Moe" in kind else {}
        sizes = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
        settings["vision_config"] = sizes | {"deepstack_visual_indexes": []}
    config = getattr(transformers, f"{kind}Config")(**settings)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
