"""Generation through the public calls, prefill included: at real models' sizes on a GPU, and tiny elsewhere."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline import generation
from ridgeline.bench import baselines, evo2, evo2_baselines
from ridgeline.bench.jobs import GIB, Contender, Job, Prepared, weight_bytes
from ridgeline.compat.evo2 import Tokenizer
from ridgeline.integrations.patching import accelerate, generation_fallback, restore
from ridgeline.quantization.quantizing import quantize_model

_WARM_UP_TOKENS, _PREFILL_PROMPTS = 4, 16
# Tokens that had nothing to do with the model would be 1.4 of the spread off, and about 4 behind the likeliest.
_SPREAD_LIMIT, _GAP_LIMIT = 0.3, 0.5
_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256}
_QWEN = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
_QWEN |= {"head_dim": 128, "vocab_size": 151936, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN |= {"moe_intermediate_size": 768, "norm_topk_prob": True}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# With transformers' default of 0.1, rounding grows until bfloat16 and float32 give unrelated tokens.
_MAMBA: dict[str, Any] = {"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 50280, "initializer_range": 0.02}
_TINY: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_TINY |= {"vocab_size": 512, "initializer_range": 0.3}


class _Sizes(NamedTuple):
    new_tokens: int  # 500 is evo2's default
    bases: int  # of a prompt
    text_tokens: int
    long_prompt: int


GPU_SIZES, CPU_SIZES = _Sizes(500, 1024, 128, 131072), _Sizes(8, 32, 8, 512)


def _vortex(models: evo2.Models, prompts: list[str], count: int) -> None:
    """As the evo2 package calls it."""
    with evo2_baselines.vortex_on(models.device):
        importlib.import_module("vortex.model.generation").generate(
            prompt_seqs=prompts,
            model=models.vortex,
            tokenizer=Tokenizer(),
            **{"n_tokens": count, "temperature": 1.0, "top_k": 4, "verbose": 0, "force_prompt_threshold": None},
            device=str(models.device),
        )


def prepare_evo2(models: evo2.Models, count: int, length: int, rows: int, distinct: int, compares: bool) -> Prepared:
    generation.release()
    genome, model = evo2.dna(distinct * length), models.own
    prompts = [genome[start : start + length] for start in range(0, len(genome), length)] * (rows // distinct)

    def errors(found: Any) -> dict[str, tuple[float, float]]:
        generation.release()
        expected = model.log_probs(prompts[-1] + found.sequences[-1])[-count:].cpu()
        return {"each base": (evo2.over_spread(found.log_probs[-1], expected), _SPREAD_LIMIT)}

    call, others = partial(_vortex, models, prompts), {}
    if compares and models.vortex:
        others["vortex"] = Contender(partial(call, count), weight_bytes(model), partial(call, _WARM_UP_TOKENS))
    # With random weights any token is as likely as a base, and only letters can be scored again.
    own = Contender(partial(model.generate, prompts, count, alphabet="ACGT"), weight_bytes(model))
    return Prepared(own, errors, others)


def random_model(device: torch.device, kind: str) -> Any:
    torch.manual_seed(0)
    transformers, on_gpu = importlib.import_module("transformers"), device.type == "cuda"
    dimensions = {"Llama": _LLAMA, "Mamba": _MAMBA, "Qwen3Moe": _QWEN}[kind] if on_gpu else _TINY
    dimensions = dimensions | (_TINY_EXPERTS if kind == "Qwen3Moe" and not on_gpu else {})
    # With tied embeddings a random model would only repeat its last token.
    config = getattr(transformers, f"{kind}Config")(**dimensions, tie_word_embeddings=False)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else None).eval()


def prepare_transformers(device: torch.device, sizes: _Sizes, kind: str, quantises: bool) -> Prepared:
    generation.release()
    model = random_model(device, kind)
    prompt = torch.randint(model.config.vocab_size, (1, sizes.text_tokens), device=device)
    if quantises:
        quantize_model(model)
    accelerate(model)

    def call(count: int = sizes.new_tokens, **options: Any) -> Tensor:
        lengths = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **lengths, **options)

    def own() -> Tensor:
        tokens = call()
        if reason := generation_fallback(model):
            raise RuntimeError(f"generate took transformers' loop: {reason}")
        return tokens

    def errors(tokens: Tensor) -> dict[str, tuple[float, float]]:
        logits = model(tokens[:, :-1]).logits[0, -sizes.new_tokens :].float()
        gaps = logits.amax(1) - logits.gather(1, tokens[0, -sizes.new_tokens :, None])[:, 0]
        return {"behind the likeliest token": (float(gaps.mean() / logits.std(1).mean()), _GAP_LIMIT)}

    def warm_up_stock() -> None:
        restore(model)
        call(_WARM_UP_TOKENS)

    def warm_up_compiled() -> None:
        if quantises:  # 4-bit weights need Ridgeline anyway, and its fused MLP makes this baseline faster
            accelerate(model)
        torch.compiler.reset()
        compiled()  # at the whole length, since another would compile again

    weights, compiled = weight_bytes(model), partial(call, cache_implementation="static")
    others = {"transformers": Contender(call, weights, warm_up_stock)}
    if kind == "Llama":
        others["compiled static cache"] = Contender(compiled, weights, warm_up_compiled)
    return Prepared(Contender(own, weights), errors, others)


def prepare_prefill(device: torch.device, length: int) -> Prepared:
    """With many rows, 4-bit weights only add work. The baselines are the dense model, before and after `accelerate`."""
    generation.release()
    dense, accelerated, model = (random_model(device, "Llama") for _ in range(3))
    accelerate(accelerated)
    quantize_model(model)
    prompt = torch.randint(model.config.vocab_size, (1, length), device=device)

    def last_logits(model: Any) -> Tensor:
        return model(prompt, logits_to_keep=1).logits.float().flatten()

    expected = last_logits(model)
    accelerate(model)
    others = {"transformers, dense": dense, "accelerated, dense": accelerated}
    return Prepared(
        Contender(partial(last_logits, model), weight_bytes(model)),
        lambda found: {"the last logits": (evo2.over_spread(found, expected), _SPREAD_LIMIT)},
        {name: Contender(partial(last_logits, each), weight_bytes(each)) for name, each in others.items()},
    )


def jobs(device: torch.device, quick: bool) -> Iterator[Job]:
    models, on_gpu = evo2.Models(device), device.type == "cuda"
    sizes = GPU_SIZES if on_gpu else CPU_SIZES

    def evo2_job(name: str, targets: dict[str, float], length: int, rows: int, distinct: int, compares: bool) -> Job:
        prepare = partial(prepare_evo2, models, sizes.new_tokens, length, rows, distinct, compares and not quick)
        return Job(f"Evo 2, {name}", models.size, prepare, targets if on_gpu else {}, tokens=rows * sizes.new_tokens)

    yield evo2_job("1 prompt", {"tokens_s": 265}, sizes.bases, 1, 1, compares=True)
    if quick:
        return
    for rows, rate in ((16, 3400), (64, 9000)):
        yield evo2_job(f"{rows} prompts", {"tokens_s": rate}, sizes.bases, rows, rows, compares=True)
        yield evo2_job(f"{rows} samples of 1 prompt", {"tokens_s": rate}, sizes.bases, rows, 1, compares=False)
    yield evo2_job(f"{sizes.long_prompt:,} bases", {"peak_bytes": 40.0 * GIB}, sizes.long_prompt, 1, 1, compares=False)
    if baselines.optional("transformers") is None:
        return
    for kind, size, quantises, rate in (
        ("Llama", "8b", False, 235),
        ("Llama", "8b", True, 500),
        ("Mamba", "1.4b", False, 750),
    ):
        prepare, name = (
            partial(prepare_transformers, device, sizes, kind, quantises),
            f"{kind}, NVFP4" if quantises else kind,
        )
        yield Job(
            name, size if on_gpu else "tiny", prepare, {"tokens_s": rate} if on_gpu else {}, tokens=sizes.new_tokens
        )
    length = _PREFILL_PROMPTS * sizes.text_tokens
    yield Job(
        f"Llama, NVFP4, prefill of {length:,}",
        "8b" if on_gpu else "tiny",
        partial(prepare_prefill, device, length),
        {},
        tokens=length,
    )
