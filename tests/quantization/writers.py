"""Checkpoints by ModelOpt and llm-compressor, of weights that their formats hold exactly.

So the dense model is the oracle. This file needs nothing of Ridgeline's, and writes the frozen samples when it is run
beside a release of either: `python writers.py modelopt Qwen3Moe mixed FOLDER`.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

TOKENS = torch.arange(24).view(2, 12) * 7 % 32
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "pad_token_id": 0}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
_EXPERTS = {
    "Llama": {},
    "Qwen3Moe": {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "Mixtral": {"num_local_experts": 3},
    "Llama4Text": {"num_local_experts": 2, "intermediate_size_mlp": 48, "moe_layers": [0]},
}


def _four_bit(shape):
    """Every row has the largest scale, so that any rows may share a global one."""
    values = _MAGNITUDES[torch.randint(8, shape)] * torch.randn(shape).sign()
    values[..., ::16] = 6 * values[..., ::16].sign().clamp(max=0).mul(2).add(1)
    scales = 448 / 2.0 ** torch.randint(3, (*shape[:-1], shape[-1] // 16))
    scales[..., 0] = 448
    return values * scales.repeat_interleave(16, -1) / 2**13


def _eight_bit(shape):
    values = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    values[:, 0] = 448
    return values / 2**10


@torch.no_grad()
def exact_model(kind, mixed):
    """Its attention is FP8 if it is `mixed`."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**_SIZES | _EXPERTS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.config.architectures = [type(model).__name__]
    for name, weight in model.model.layers.named_parameters():
        if weight.dim() > 1 and not name.endswith(("gate.weight", "router.weight")):
            weight = weight.mT if weight.dim() == 3 and kind == "Llama4Text" else weight
            weight.copy_((_eight_bit if mixed and "self_attn" in name else _four_bit)(weight.shape))
    return model


def _rules(recipe, prefix=""):
    """Recipes were mappings from patterns before they were lists."""
    rules = recipe["quant_cfg"]
    if isinstance(rules, dict):
        return {prefix + key: rule for key, rule in rules.items() if not prefix or key.endswith("t_quantizer")}
    kept = [rule for rule in rules if not prefix or rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer")]
    return [rule | {"quantizer_name": prefix + rule["quantizer_name"]} for rule in kept]


def modelopt(model, mixed, folder):
    """Activations and the attention cache are calibrated on two tokens, which leaves some experts without."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    parts = [_rules(mtq.NVFP4_DEFAULT_CFG), *([_rules(mtq.FP8_DEFAULT_CFG, "*self_attn")] if mixed else [])]
    parts += [_rules(mtq.FP8_KV_CFG)] if hasattr(mtq, "FP8_KV_CFG") else []
    if isinstance(parts[0], dict):
        rules = {key: rule for part in parts for key, rule in part.items()} | {"*.gate.*": {"enable": False}}
    else:
        rules = [rule for part in parts for rule in part]
    mtq.quantize(model, {"quant_cfg": copy.deepcopy(rules), "algorithm": "max"}, lambda model: model(TOKENS[:1, :2]))
    export_hf_checkpoint(model, export_dir=folder)


def llm_compressor(model, mixed, folder):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    targets = {"NVFP4A16": ["Linear"]}
    if mixed:
        targets = {"NVFP4A16": ["re:.*(gate|up|down)_proj$"], "FP8_DYNAMIC": ["re:.*self_attn.*_proj$"]}
    groups = {f"group_{i}": preset_name_to_scheme(*each) for i, each in enumerate(targets.items())}
    recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head", "re:.*\\.(gate|router)$"])
    with tempfile.TemporaryDirectory() as source:  # it reads the config from where the model came
        model.save_pretrained(source)
        model = type(model).from_pretrained(source)
        oneshot(model=model, recipe=recipe, tokenizer=transformers.ByT5Tokenizer())
        model.save_pretrained(folder, save_compressed=True)


def write(writer, kind, mixed, folder):
    model = exact_model(kind, mixed)
    with torch.no_grad():
        logits = model(TOKENS).logits
    writer(model, mixed, folder)
    save_file({"logits": logits}, Path(folder) / "expected.safetensors")


if __name__ == "__main__":
    write(globals()[sys.argv[1]], sys.argv[2], sys.argv[3] == "mixed", sys.argv[4])
