"""Small models of common architectures. `python -m tests.integrations.architectures` writes the manual's table."""

from pathlib import Path

import torch

import ridgeline
from tests.quantization.models import MIXTURES, make

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "architectures.md"
HEADS = {"num_key_value_heads": 2, "head_dim": 16}
KEYS = {"num_key_value_heads": 2}
SCAN = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 8}
LIMIT = {"time_step_limit": (0.02, 0.5)}
DELTA = {key: value for key, value in MIXTURES["Qwen3Next"].items() if key.startswith(("linear", "layer_types"))}
PER_LAYER = {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
FALCON_H1 = {"mamba_d_ssm": 128, "mamba_rms_norm": True, "mlp_multipliers": [0.7, 1.3], "key_multiplier": 0.6}
FALCON_H1 |= {"ssm_multipliers": [0.9, 1.2, 0.8, 1.1, 0.7], "ssm_in_multiplier": 1.3, "ssm_out_multiplier": 0.8}
FALCON_H1 |= {"attention_in_multiplier": 1.2, "attention_out_multiplier": 0.7}
FALCON_H1 |= {"embedding_multiplier": 2.0, "lm_head_multiplier": 0.5}
GRANITE = {"residual_multiplier": 0.6, "embedding_multiplier": 2.0, "logits_scaling": 3.0, "attention_multiplier": 0.4}
GRANITE |= {"shared_intermediate_size": 48, "num_local_experts": 4, "layer_types": ["mamba", "attention"]}
NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 8}
NEMOTRON |= {"layers_block_type": ["mamba", "attention", "mlp", "moe"], "num_hidden_layers": 4, "moe_latent_size": 32}
ZAMBA2 = {"n_mamba_heads": 8, "mamba_d_state": 16, "mamba_ngroups": 2, "chunk_size": 8, "adapter_rank": 16}
ZAMBA2 |= {"layers_block_type": ["mamba", "hybrid", "hybrid"], "num_hidden_layers": 3, "use_mem_rope": True}
MAMBA2 = {
    "Mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 2, "chunk_size": 8} | LIMIT,
    "Bamba": SCAN | KEYS | LIMIT | {"attn_layer_indices": [1]},
    "Zamba2": ZAMBA2 | {"use_shared_attention_adapter": True, "tie_word_embeddings": False},
    "FalconH1": SCAN | KEYS | LIMIT | FALCON_H1,
    "NemotronH": MIXTURES["NemotronH"] | NEMOTRON,
    "GraniteMoeHybrid": SCAN | KEYS | LIMIT | GRANITE,
}
ARCHITECTURES = MAMBA2 | {
    "Mamba": {},
    "FalconMamba": {},
    "Jamba": KEYS | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "Lfm2": KEYS | {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "Lfm2Moe": KEYS
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4, "moe_intermediate_size": 32},
    "Qwen3_5Text": HEADS | DELTA,
    "Qwen3_5MoeText": MIXTURES["Qwen3Next"],
    **{name: MIXTURES[name] for name in ("Qwen3Next", "Qwen3Moe", "Mixtral", "DeepseekV3", "Glm4Moe", "Llama4Text")},
    **dict.fromkeys(("Llama", "Olmo", "Olmo2", "Olmo3", "Granite", "Cohere", "Cohere2", "SmolLM3", "Phi3"), KEYS),
    **dict.fromkeys(("Mistral", "Ministral", "Qwen2", "Qwen3", "Glm", "Glm4", "Gemma", "Gemma2", "Gemma3Text"), HEADS),
    "Gemma3nText": HEADS | PER_LAYER | WINDOWS | {"activation_sparsity_pattern": [0.9, 0.0], "laurel_rank": 8},
    "Gemma4Text": HEADS | PER_LAYER | WINDOWS | {"global_head_dim": 16},
    "GPTNeoX": {},
}
HEADER = """# Architectures

What `ridgeline.accelerate` does to transformers' models. The test that compares each one's logits and gradients with
transformers' own writes this table. Other architectures get what they share with these: any gated MLP is found by
what it computes, and an RMSNorm by being a copy of Llama's, as most are.

| Model | On Ridgeline's kernels | Large modules that are left | Fast `generate` |
|---|---|---|---|
"""


def build(name, dtype=torch.float32, **changes):
    model = make(name, dtype, **{"eos_token_id": None, "bos_token_id": None} | ARCHITECTURES[name] | changes)
    for parameter in model.parameters():  # or norms and biases would do nothing
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 4
    return model


def row(name, model, report):
    kinds = ("Mamba-2 mixer", "Mamba mixer", "short convolution", "MLP")
    replaced = [kind for kind in kinds if any(kind in description for description in report.replaced.values())]
    left = sorted({f"`{type(model.get_submodule(each)).__name__}`" for each in report.left if each})
    is_fast = report.generation == {"": "the fast loop"}
    return f"| {name.removesuffix('Text')} | {', '.join(replaced)} | {', '.join(left)} | {'yes' if is_fast else ''} |"


if __name__ == "__main__":
    models = {name: build(name) for name in sorted(ARCHITECTURES)}
    PAGE.write_text(HEADER + "".join(f"{row(n, model, ridgeline.accelerate(model))}\n" for n, model in models.items()))
