"""The released names and signatures. A line here may gain a keyword argument; none may change or go."""

import importlib
import inspect
import re
import subprocess
import sys
from functools import reduce

import pytest

import ridgeline
from ridgeline import cli

MAMBA_STATE = "*, initial_state=None, return_final_state=False, cu_seqlens=None"
STATE = f"{MAMBA_STATE}, padding_mask=None"
SHARD = "*, group=None, initial_state=None, return_final_state=False"
SCAN = "u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False"
SIGNATURES = {
    "models.Evo2": "(config)",
    "models.Evo2.from_pretrained": "(source, *, config=None, device=None, dtype=None, fp8='auto', weights=None, "
    "base=None)",
    "models.Evo2.random": "(size_or_config, *, seed=0, device=None, dtype=None, fp8='auto', weights=None)",
    "models.Evo2.forward": "(self, tokens, *, cu_seqlens=None, cache=None)",
    "models.Evo2.log_probs": "(self, sequence, *, overlap=None, chunk_size=None)",
    "models.Evo2.score": "(self, sequences, *, reduce='mean', both_strands=False, overlap=None, chunk_size=None)",
    "models.Evo2.score_variants": "(self, reference, variants, *, window=8192, chunk_size=None)",
    "models.Evo2.embed": "(self, sequences, layers, *, pool='mean', chunk_size=None)",
    "models.Evo2.generate": "(self, prompts, max_new_tokens, *, temperature=1.0, top_k=4, top_p=1.0, seed=None, "
    "alphabet=None, on_bases=None, chunk_size=None)",
    "models.Evo2.export": "(self, path, *, base=None)",
    "models.finetune": "(sequences, output, options=None, *, model='evo2_7b', config=None, device=None, dtype=None, "
    "weights=None, validation=None, save_every=100, chunk_size=None, context_parallel=1, checkpointing=None, "
    "progress=None)",
    "models.Training": "(*, method='lora', rank=None, length=8192, batch_size=4, epochs=None, steps=None, "
    "learning_rate=None, both_strands=True, repeat_weight=1.0, held_out=0.05, seed=0)",
    "models.LogEntry": "(step, bases, learning_rate, loss, gradient_norm, held_out_loss=None)",
    "models.Generation": "(sequences, log_probs)",
    "generation.generate": "(model, decoder, prompts, max_new_tokens, sampling=None, *, seed=None, stop_tokens=(), "
    "min_new_tokens=0, banned_tokens=(), on_tokens=None)",
    "generation.Decoder": "(allocate, prefill, step)",
    "generation.Generated": "(tokens, log_probs)",
    "generation.Sampling": "(*, repetition_penalty=1.0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)",
    "generation.release": "(model=None)",
    "generation_fallback": "(model)",
    "compat.evo2.Evo2.generate": "(self, prompt_seqs, n_tokens=500, temperature=1.0, top_k=4, top_p=1.0, batched=True, "
    "cached_generation=True, verbose=1, force_prompt_threshold=None)",
    "models.Evo2.save_pretrained": "(self, folder)",
    "models.Evo2Cache": "()",
    "models.Evo2Cache.fork": "(self)",
    "rms_norm": "(x, weight, eps=1e-06, *, residual=None, eps_outside=False)",
    "rotary": "(x, cos, sin)",
    "hyena_fir": f"(x1, x2, v, taps, skip=None, {STATE})",
    "hyena_modal": f"(x1, x2, v, residues, log_poles, skip=None, {STATE})",
    "hyena_fir_step": "(x1, x2, v, taps, skip=None, *, state)",
    "hyena_modal_step": "(x1, x2, v, residues, log_poles, skip=None, *, state)",
    "modal_filter": "(residues, log_poles, length)",
    "fft_conv": "(u, h, skip=None, *, gate=None)",
    "selective_scan": f"({SCAN}, {MAMBA_STATE})",
    "selective_scan_step": f"({SCAN}, *, state)",
    "causal_conv1d": f"(x, weight, bias=None, activation=None, {MAMBA_STATE})",
    "causal_conv1d_step": "(x, weight, bias=None, activation=None, *, state)",
    "nvfp4.NVFP4Tensor": "(codes, scales, global_scale)",
    "nvfp4.NVFP4Tensor.dequantize": "(self, dtype=torch.float32)",
    "nvfp4.NVFP4Tensor.to": "(self, device, *, non_blocking=False)",
    "nvfp4.quantize": "(w, *, search=False, global_scale=None, rotation=None, signs=None)",
    "nvfp4.dequantize": "(weight, dtype=torch.float32)",
    "nvfp4.linear": "(x, weight, bias=None)",
    "nvfp4.gemv": "(a, b, sfa, sfb, out=None)",
    "nvfp4.swizzle_scales": "(scales)",
    "nvfp4.unswizzle_scales": "(swizzled, rows, columns)",
    "nvfp4.quantize_model": "(model, *, search=True, skip=(), device=None, progress=None, rotation=None, "
    "share_scales=True, calibration=None, method=None, towers=False)",
    "nvfp4.dequantize_model": "(model, *, dtype=None)",
    "nvfp4.NVFP4Config": "(*, search=True, skip=(), rotation=None, share_scales=True, towers=False, device=None, "
    "progress=None)",
    "nvfp4.experts": "(x, indices, weights, w_gate, w_up, w_down, activation='silu', *, residual=None)",
    "nn.NVFP4Experts": "(gate, up, down, activation='silu')",
    "nn.NVFP4Experts.forward": "(self, hidden_states, top_k_index, top_k_weights, residual=None)",
    "nn.NVFP4Experts.matrix": "(self, layer)",
    "nn.NVFP4Linear.dequantize": "(self, dtype=None)",
    "nn.NVFP4Linear.make_dense": "(self, weight)",
    "nvfp4.save_model": "(model, folder, *, tokenizer=None, max_shard_bytes=4000000000)",
    "nvfp4.load_model": "(source, *, device='cpu', dtype=None, revision=None, device_map=None, max_memory=None)",
    "nn.NVFP4Linear": "(in_features, out_features, bias=True, device=None, dtype=None, *, rotation=None)",
    "nn.NVFP4Linear.forward": "(self, input)",
    "nn.NVFP4Linear.reset_parameters": "(self)",
    "nn.NVFP4Linear.from_weight": "(weight, bias=None, *, rotation=None)",
    "nn.NVFP4Linear.from_linear": "(linear, *, search=True, rotation=None)",
    "gated_mlp": "(x, w_gate, w_up, w_down, activation='silu', *, b_gate=None, b_up=None, b_down=None, "
    "recompute=False, chunk_rows=None)",
    "nn.GatedMLP": "(hidden_size, intermediate_size, activation='silu', *, bias=False, recompute=False, "
    "chunk_rows=None, device=None, dtype=None)",
    "nn.GatedMLP.reset_parameters": "(self)",
    "nn.GatedMLP.forward": "(self, x)",
    "hadamard": "(x, scale=None, *, block_size=None, inverse=False, signs=None)",
    "nn.Hadamard": "(width=None, scale=None, *, block_size=None, inverse=False, random_signs=False, seed=None, "
    "device=None)",
    "nn.Hadamard.forward": "(self, x)",
    "nn.Hadamard.transposed": "(self)",
    "nn.Hadamard.reset_parameters": "(self)",
    "compat.fast_hadamard_transform.hadamard_transform": "(x, scale=1.0)",
    "compat.fast_hadamard_transform.hadamard_transform_12N": "(x, scale=1.0)",
    "compat.fast_hadamard_transform.hadamard_transform_20N": "(x, scale=1.0)",
    "compat.fast_hadamard_transform.hadamard_transform_28N": "(x, scale=1.0)",
    "distributed.hyena_fir": f"(x1, x2, v, taps, skip=None, {SHARD}, padding_mask=None)",
    "distributed.hyena_modal": f"(x1, x2, v, residues, log_poles, skip=None, {SHARD}, padding_mask=None)",
    "distributed.causal_conv1d": f"(x, weight, bias=None, activation=None, {SHARD})",
    "distributed.selective_scan": f"({SCAN}, {SHARD})",
    "distributed.context_parallel": "(model, group=None)",
    "accelerate": "(model, *, recompute=False)",
    "restore": "(model)",
    "Report": "(replaced=<factory>, restored=<factory>, left=<factory>, generation=<factory>, parameters=None, "
    "norms=())",
    "nn.HyenaMixer": "(channels, *, taps=None, modes=None, groups=None, short_taps=3, short_bias=False, skip=True, "
    "interleaved=True, device=None, dtype=None)",
    "nn.HyenaMixer.forward": f"(self, z, {STATE})",
    "nn.HyenaMixer.step": "(self, z, state)",
    "nn.HyenaMixer.zero_state": "(self, batch)",
    "nn.HyenaMixer.reset_parameters": "(self)",
    "nn.HyenaState": "(short, inner)",
    "nn.MambaMixer": "(d_model, d_state=16, d_conv=4, expand=2, dt_rank='auto', dt_min=0.001, dt_max=0.1, *, "
    "conv_bias=True, bias=False, device=None, dtype=None)",
    "nn.MambaMixer.forward": f"(self, hidden_states, {STATE})",
    "nn.MambaMixer.step": "(self, hidden_states, state)",
    "nn.MambaMixer.zero_state": "(self, batch)",
    "nn.MambaMixer.reset_parameters": "(self)",
    "nn.MambaState": "(conv, scan)",
    "compat.mamba_ssm.selective_scan_fn": f"({SCAN}, return_last_state=False)",
    "compat.mamba_ssm.selective_state_update": "(state, x, dt, A, B, C, D=None, z=None, dt_bias=None, "
    "dt_softplus=False, state_batch_indices=None)",
    "compat.mamba_ssm.mamba_inner_fn": "(xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, "
    "out_proj_weight, out_proj_bias, A, B=None, C=None, D=None, delta_bias=None, B_proj_bias=None, C_proj_bias=None, "
    "delta_softplus=True, checkpoint_lvl=1, b_rms_weight=None, c_rms_weight=None, dt_rms_weight=None, "
    "b_c_dt_rms_eps=1e-06)",
    "compat.causal_conv1d.causal_conv1d_fn": "(x, weight, bias=None, seq_idx=None, initial_states=None, "
    "return_final_states=False, final_states_out=None, activation=None)",
    "compat.causal_conv1d.causal_conv1d_update": "(x, conv_state, weight, bias=None, activation=None, "
    "cache_seqlens=None, conv_state_indices=None)",
    "compat.evo2.Evo2": "(model_name='evo2_7b', local_path=None, use_kernels=False)",
    "compat.evo2.Evo2.forward": "(self, input_ids, return_embeddings=False, layer_names=None)",
    "compat.evo2.Evo2.score_sequences": "(self, seqs, batch_size=1, prepend_bos=False, reduce_method='mean', "
    "average_reverse_complement=False)",
    "compat.vortex.hcs_depthwise_conv": "(u, weight)",
    "compat.vortex.hcs_conv": "(x1, x2, v, weight, bias=None, *, gated_bias=False, padding_mask=None)",
    "compat.vortex.hcm_fft_conv": "(u, k, D, dropout_mask, gelu=False, k_rev=None, bidirectional=False, "
    "print_activations=False, layer_idx=None, **kwargs)",
    "compat.vortex.hcl_fft_conv": "(h, x1v, x2, D, L, fft_size)",
    "compat.vortex.hcl_compute_filter": "(residues, log_poles, t)",
    "ssd": "(x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, *, dt_limit=None, initial_state=None, "
    "return_final_state=False, cu_seqlens=None)",
    "ssd_step": "(x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, *, dt_limit=None, state)",
    "gated_rms_norm": "(x, z, weight, eps=1e-05, *, group_size=None, norm_before_gate=False)",
    "distributed.ssd": "(x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, *, group=None, "
    "dt_limit=None, initial_state=None, return_final_state=False)",
    "nn.GatedRMSNorm": "(width, eps=1e-05, group_size=None, norm_before_gate=False, *, device=None, dtype=None)",
    "nn.GatedRMSNorm.forward": "(self, x, z)",
    "nn.Mamba2Mixer": "(d_model, d_state=128, d_conv=4, expand=2, headdim=64, ngroups=1, *, d_ssm=None, "
    "D_has_hdim=False, rmsnorm=True, norm_before_gate=False, A_init_range=(1, 16), dt_min=0.001, dt_max=0.1, "
    "dt_limit=None, conv_bias=True, bias=False, device=None, dtype=None)",
    "nn.Mamba2Mixer.forward": "(self, hidden_states, *, initial_state=None, return_final_state=False, "
    "cu_seqlens=None, padding_mask=None)",
    "nn.Mamba2Mixer.step": "(self, hidden_states, state)",
    "nn.Mamba2Mixer.zero_state": "(self, batch)",
    "compat.install": "()",
    "compat.uninstall": "()",
    "compat.mamba_ssm.Block": "(dim, mixer_cls, mlp_cls=<class 'torch.nn.modules.linear.Identity'>, norm_cls=<class "
    "'torch.nn.modules.normalization.LayerNorm'>, fused_add_norm=False, residual_in_fp32=False)",
    "compat.mamba_ssm.GatedMLP": "(in_features, hidden_features=None, out_features=None, activation=<function silu>, "
    "bias=False, multiple_of=128, device=None, dtype=None)",
    "compat.mamba_ssm.GenerationMixin": "()",
    "compat.mamba_ssm.InferenceParams": "(max_seqlen, max_batch_size, seqlen_offset=0, batch_size_offset=0, "
    "key_value_memory_dict=<factory>, lengths_per_sample=None)",
    "compat.mamba_ssm.LayerNormGated": "(hidden_size, eps=1e-05, group_size=None, norm_before_gate=True, device=None, "
    "dtype=None)",
    "compat.mamba_ssm.Mamba": "(d_model, d_state=16, d_conv=4, expand=2, dt_rank='auto', dt_min=0.001, dt_max=0.1, "
    "dt_init='random', dt_scale=1.0, dt_init_floor=0.0001, conv_bias=True, bias=False, use_fast_path=True, "
    "layer_idx=None, device=None, dtype=None, bimamba_type='none', if_divide_out=False, init_layer_scale=None)",
    "compat.mamba_ssm.Mamba2": "(d_model, d_state=128, d_conv=4, conv_init=None, expand=2, headdim=64, d_ssm=None, "
    "ngroups=1, A_init_range=(1, 16), D_has_hdim=False, rmsnorm=True, norm_before_gate=False, dt_min=0.001, "
    "dt_max=0.1, dt_init_floor=0.0001, dt_limit=(0.0, inf), bias=False, conv_bias=True, chunk_size=256, "
    "use_mem_eff_path=True, layer_idx=None, process_group=None, sequence_parallel=True, device=None, dtype=None)",
    "compat.mamba_ssm.MambaConfig": "(d_model=2560, d_intermediate=0, n_layer=64, vocab_size=50277, "
    "ssm_cfg=<factory>, attn_layer_idx=<factory>, attn_cfg=<factory>, rms_norm=True, residual_in_fp32=True, "
    "fused_add_norm=True, pad_vocab_size_multiple=8, tie_embeddings=True)",
    "compat.mamba_ssm.MambaLMHeadModel": "(config, initializer_cfg=None, device=None, dtype=None)",
    "compat.mamba_ssm.MixerModel": "(d_model, n_layer, d_intermediate=0, vocab_size=0, ssm_cfg=None, "
    "attn_layer_idx=None, attn_cfg=None, norm_epsilon=1e-05, rms_norm=False, initializer_cfg=None, "
    "fused_add_norm=False, residual_in_fp32=False, device=None, dtype=None)",
    "compat.mamba_ssm.RMSNorm": "(hidden_size, eps=1e-05, dropout_p=0.0, device=None, dtype=None)",
    "compat.mamba_ssm.RMSNormGated": "(hidden_size, eps=1e-05, group_size=None, norm_before_gate=True, device=None, "
    "dtype=None)",
    "compat.mamba_ssm.create_block": "(d_model, d_intermediate=0, ssm_cfg=None, attn_layer_idx=None, attn_cfg=None, "
    "norm_epsilon=1e-05, rms_norm=False, residual_in_fp32=False, fused_add_norm=False, layer_idx=None, device=None,"
    " dtype=None)",
    "compat.mamba_ssm.layer_norm_fn": "(x, weight, bias, residual=None, x1=None, weight1=None, bias1=None, eps=1e-06,"
    " dropout_p=0.0, rowscale=None, prenorm=False, residual_in_fp32=False, is_rms_norm=False, "
    "return_dropout_mask=False)",
    "compat.mamba_ssm.layernorm_fn": "(x, weight, bias, z=None, eps=1e-06, group_size=None, norm_before_gate=True, "
    "is_rms_norm=False)",
    "compat.mamba_ssm.load_config_hf": "(model_name)",
    "compat.mamba_ssm.load_state_dict_hf": "(model_name, device=None, dtype=None)",
    "compat.mamba_ssm.mamba_chunk_scan_combined": "(x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, "
    "initial_states=None, seq_idx=None, cu_seqlens=None, dt_softplus=False, dt_limit=(0.0, inf), "
    "return_final_states=False, return_varlen_states=False, state_dtype=None)",
    "compat.mamba_ssm.mamba_inner_fn_no_out_proj": "(xz, conv1d_weight, conv1d_bias, x_proj_weight, "
    "delta_proj_weight, A, B=None, C=None, D=None, delta_bias=None, B_proj_bias=None, C_proj_bias=None, "
    "delta_softplus=True, *, b_rms_weight=None, c_rms_weight=None, dt_rms_weight=None, b_c_dt_rms_eps=1e-06)",
    "compat.mamba_ssm.mamba_split_conv1d_scan_combined": "(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, "
    "chunk_size, initial_states=None, seq_idx=None, dt_limit=(0.0, inf), return_final_states=False, "
    "activation='silu', rmsnorm_weight=None, rmsnorm_eps=1e-06, outproj_weight=None, outproj_bias=None, "
    "headdim=None, ngroups=1, norm_before_gate=True, state_dtype=None)",
    "compat.mamba_ssm.rms_norm_fn": "(x, weight, bias, residual=None, x1=None, weight1=None, bias1=None, eps=1e-06, "
    "dropout_p=0.0, rowscale=None, prenorm=False, residual_in_fp32=False, return_dropout_mask=False)",
    "compat.mamba_ssm.rmsnorm_fn": "(x, weight, bias, z=None, eps=1e-06, group_size=None, norm_before_gate=True)",
    "compat.mamba_ssm.Mamba.forward": "(self, hidden_states, inference_params=None)",
    "compat.mamba_ssm.Mamba.step": "(self, hidden_states, conv_state, ssm_state)",
    "compat.mamba_ssm.Mamba.allocate_inference_cache": "(self, batch_size, max_seqlen, dtype=None, **_)",
    "compat.mamba_ssm.Mamba2.forward": "(self, u, seqlen=None, seq_idx=None, cu_seqlens=None, inference_params=None)",
    "compat.mamba_ssm.Block.forward": "(self, hidden_states, residual=None, inference_params=None, **mixer_kwargs)",
    "compat.mamba_ssm.MambaLMHeadModel.forward": "(self, input_ids, position_ids=None, inference_params=None, "
    "num_last_tokens=0, **mixer_kwargs)",
    "compat.mamba_ssm.MambaLMHeadModel.generate": "(self, input_ids, max_length, top_k=1, top_p=0.0, min_p=0.0, "
    "temperature=1.0, return_dict_in_generate=False, output_scores=False, *, repetition_penalty=1.0, "
    "eos_token_id=None, vocab_size=None, cg=False, enable_timing=False, streamer=None)",
    "compat.mamba_ssm.MambaLMHeadModel.from_pretrained": "(pretrained_model_name, device=None, dtype=None, **kwargs)",
    "compat.mamba_ssm.MambaLMHeadModel.save_pretrained": "(self, save_directory)",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    signature = inspect.signature(reduce(getattr, name.split("."), ridgeline))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    assert re.sub(r" at 0x\w+", "", str(inspect.Signature(bare))) == SIGNATURES[name]


@pytest.mark.parametrize(
    "name",
    [
        "integrations.packed.ModelForward",
        "integrations.patching.Forward",
        "integrations.vortex.cascade_forward",
        "integrations.transformers.mixer_forward",
        "integrations.short_conv.forward",
        "integrations.mlp.mlp_forward",
        "integrations.mlp.recomputing_mlp_forward",
        "integrations.nvfp4.rotations.Scheme",
        "integrations.nvfp4.rotations.StoredRotation",
        "integrations.nvfp4.rotations.rotate_input",
        "integrations.nvfp4.rotations.rotate_output",
        "quantization.saving.save_pretrained",
        "nn.hadamard.Hadamard",
        "nn.hyena.HyenaMixer",
        "nn.mamba.MambaMixer",
        "nn.mamba.StepProjection",
        "nn.mamba2.Mamba2Mixer",
        "nn.mamba2.GatedRMSNorm",
        "compat.mamba_ssm.mixers.Mamba",
        "compat.mamba_ssm.mixers.Mamba2",
        "compat.mamba_ssm.norms.LayerNormGated",
        "compat.mamba_ssm.norms.RMSNorm",
        "compat.mamba_ssm.norms.RMSNormGated",
        "compat.mamba_ssm.models.Block",
        "compat.mamba_ssm.models.BlockWithoutMLP",
        "compat.mamba_ssm.models.GatedMLP",
        "compat.mamba_ssm.models.MixerModel",
        "compat.mamba_ssm.models.MambaConfig",
        "compat.mamba_ssm.models.MambaLMHeadModel",
        "nn.mlp.GatedMLP",
        "nn.nvfp4.NVFP4Linear",
        "nn.experts.NVFP4Experts",
        "nn.experts.PreroutedExperts",
        "nn.fp8.FP8Linear",
        "integrations.generate.api.Generate",
        "nn.pairs.narrow_storage",
        "nvfp4.tensor.NVFP4Tensor",
    ],
)
def test_what_pickled_models_name_stays_in_place(name):
    module, _, attribute = name.rpartition(".")
    assert callable(getattr(importlib.import_module(f"ridgeline.{module}"), attribute))


def test_every_exported_name_is_listed():
    modules = {"": ridgeline, "nn.": ridgeline.nn, "nvfp4.": ridgeline.nvfp4, "distributed.": ridgeline.distributed}
    modules |= {"models.": ridgeline.models, "generation.": ridgeline.generation}
    modules |= {f"compat.{name}.": getattr(ridgeline.compat, name) for name in ridgeline.compat.__all__}
    exported = {prefix + name for prefix, module in modules.items() for name in module.__all__}
    exceptions = {"FallbackError", "FallbackWarning", "nvfp4.CheckpointWarning"}
    assert exported - set(SIGNATURES) == exceptions | {"compat", "distributed", "generation", "models", "nn", "nvfp4"}


def test_import_needs_no_context_no_triton_and_no_compiler():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['triton', 'cuda', 'vortex', 'transformers', 'safetensors']));"
        "import ridgeline, torch; ridgeline.nvfp4.quantize_model(torch.nn.Linear(16, 1)); x = torch.ones(1, 1, 3);"
        "print(ridgeline.hyena_fir(x, x, x, x[0]).tolist(), torch.cuda.is_initialized())"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output == "[[[1.0, 2.0, 3.0]]] False\n"


MODEL_FLAGS = "--model --config --device --dtype --fp8 --weights --base --chunk-size"
FLAGS = {
    "score": f"-o --output --track --plot --both-strands --overlap {MODEL_FLAGS}",
    "variants": f"-o --output --window {MODEL_FLAGS}",
    "embed": f"-o --output --layer --pool {MODEL_FLAGS}",
    "generate": "-o --output --length --samples --with-prompt --temperature --top-k --top-p --alphabet --seed "
    + MODEL_FLAGS,
    "finetune": "-o --output --length --one-strand --repeat-weight --held-out --validation --method --rank --epochs "
    f"--batch-size --steps --learning-rate --seed --save-every --context-parallel --checkpointing {MODEL_FLAGS}",
    "export": f"-o --output --calibration --calibration-bases --method {MODEL_FLAGS}",
    "quantize": "--eval --eval-tokens --calibration --calibration-tokens --method --no-search --no-shared-scales "
    "--rotation --skip --towers --device",
    "compare": f"--bases --dense-device {MODEL_FLAGS}",
    "verify": f"--loss-only {MODEL_FLAGS}",
    "selftest": "--device --serial",
}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"-[\w-]+", capsys.readouterr().out))
