"""transformers' `generate` after `accelerate`, against its own loop."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from ridgeline.generation import loop
from ridgeline.integrations.generate import decoding, mixers
from tests.common import is_emulated
from tests.quantization.models import MIXTURES, make, transformers

GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SCAN = {"state_size": 8, "time_step_rank": 16, "tie_word_embeddings": False, "initializer_range": 0.5}
UNTIED = {"tie_word_embeddings": False}  # or a random Gemma only repeats its last token
JAMBA = {"num_key_value_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [7.0] * 4, "partial_rotary_factor": 0.5}
MODELS = {
    "Llama": ("Llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "Llama 3": ("Llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}),
    "YaRN": ("Qwen2", GROUPED | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "Mistral": ("Mistral", GROUPED | {"sliding_window": 5}),
    "Qwen2": ("Qwen2", WINDOWED | {"use_sliding_window": True}),
    "Qwen3": ("Qwen3", GROUPED),
    "Gemma": ("Gemma", GROUPED | UNTIED),
    "Gemma2": ("Gemma2", WINDOWED | UNTIED | {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 1.0}),
    "Gemma3": ("Gemma3Text", WINDOWED | UNTIED),
    "Phi3": ("Phi3", {"sliding_window": 7, "num_key_value_heads": 2}),
    "Mamba": ("Mamba", SCAN | {"use_bias": True}),
    "FalconMamba": ("FalconMamba", SCAN),
    "Jamba": ("Jamba", JAMBA | {"num_experts": 4, "use_mamba_kernels": False}),
    "Mixtral": ("Mixtral", MIXTURES["Mixtral"] | {"sliding_window": 5}),
    "Qwen3Moe": (
        "Qwen3Moe",
        MIXTURES["Qwen3Moe"] | {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 5},
    ),
    "Glm4Moe": ("Glm4Moe", MIXTURES["Glm4Moe"] | {"use_qk_norm": True, "routed_scaling_factor": 2.5}),
}
PROMPTS = [[5, 17, 3, 60, 8, 91, 44, 23, 9], [70, 4], [12, 33, 33, 85, 6, 50]]


def pair(name, device="cpu", dtype=torch.float32, **changes):
    """Return an accelerated model, and a copy that is not."""
    kind, options = MODELS[name]
    stock = make(kind, dtype, **{"eos_token_id": None} | options | changes)
    if name == "Gemma2":
        stock.set_attn_implementation("eager")  # SDPA has no soft cap
    for key, parameter in stock.named_parameters():  # or norms and biases would do nothing
        if parameter.dim() == 1 and "dt_proj" not in key:
            parameter.data += torch.randn_like(parameter) / 4
    model = copy.deepcopy(stock.to(device))
    assert ridgeline.accelerate(model).generation == {"": "the fast loop"}
    return model, stock


def batch(model, prompts=PROMPTS):
    longest = max(map(len, prompts))
    tokens = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def assert_same(model, stock, fallback=None, inputs=None, **options):
    found = []
    for each in (model, stock):
        torch.manual_seed(1)
        found.append(each.generate(**inputs or batch(each), **{"max_new_tokens": 12} | options))
    reason = ridgeline.generation_fallback(model)
    assert reason is None if fallback is None else fallback in reason, reason
    assert torch.equal(*(getattr(each, "sequences", each) for each in found))
    return found[0]


@pytest.fixture
def logits(monkeypatch):
    """The loop's logits in the last call, as (rows, steps, vocabulary)."""
    kept, run = [], loop.run

    def keeping(model, decoder, request, **options):
        *found, rows = run(model, decoder, loop.Request(**vars(request) | {"wants_logits": True}), **options)
        kept[:] = rows
        return found

    monkeypatch.setattr(loop, "run", keeping)
    return lambda: torch.stack(kept)


@torch.no_grad()
def forced(stock, prompts, tokens, count):
    """Return the logits that one plain pass over each row gives for its new tokens."""
    rows = [row[-count - len(prompt) : -1] for row, prompt in zip(tokens, prompts, strict=True)]
    return torch.stack([stock(row[None]).logits[0, -count:].float().cpu() for row in rows])


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_logits_are_transformers(real_device, logits, monkeypatch, name):
    model, stock = pair(name, real_device)
    for prompts, chunk in ((PROMPTS, 64), (PROMPTS[:1], 64), ([*PROMPTS, PROMPTS[0]], 4)):
        monkeypatch.setattr(decoding, "_CHUNK", chunk)
        tokens = model.generate(**batch(model, prompts), max_new_tokens=12)
        assert ridgeline.generation_fallback(model) is None
        expected = forced(stock, prompts, tokens, 12)
        torch.testing.assert_close(logits(), expected, rtol=1e-3, atol=1e-3)
        assert torch.equal(tokens[:, -12:].cpu(), expected.argmax(2))
    assert_same(model, stock, inputs=batch(model, PROMPTS[:1]))


@pytest.mark.parametrize("name", ["Jamba", "Mixtral", "Qwen3Moe", "Glm4Moe"])
def test_4_bit_experts_give_the_tokens_of_transformers_loop(real_device, name):
    model, stock = pair(name, real_device)
    for each in (model, stock):
        assert "NVFP4 experts" in nvfp4.quantize_model(each, search=False).replaced.values()
    assert_same(model, stock)


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Gemma2", "Phi3", "Mamba", "Jamba", "Qwen3Moe", "Glm4Moe"])
def test_the_fused_kernels_in_16_bits(kernel_device, logits, name, quantised):
    if is_emulated(kernel_device) and (name, quantised) != ("Llama", False):
        pytest.skip("each emulated variant takes seconds to build")
    # A rounding may change the choice of experts, so there is none to make.
    experts = {"Jamba": {"num_experts": 1}, "Qwen3Moe": {"num_experts_per_tok": 4}}.get(name, {})
    experts |= {"num_experts_per_tok": 4, "topk_group": 2} if name == "Glm4Moe" else {}
    model, stock = pair(name, kernel_device, torch.bfloat16, intermediate_size=128, **experts)
    if quantised:
        nvfp4.quantize_model(model), nvfp4.quantize_model(stock)
    for prompts in (PROMPTS[:2], PROMPTS * 4)[: 1 if is_emulated(kernel_device) else 2]:
        tokens = model.generate(**batch(model, prompts), max_new_tokens=6)
        assert ridgeline.generation_fallback(model) is None
        exact = forced(copy.deepcopy(stock).float(), prompts, tokens, 6)
        assert (logits() - exact).norm() < 2 * (forced(stock, prompts, tokens, 6) - exact).norm()


@pytest.mark.parametrize("change", [None, "a bias", "4 bits", "GELU", "5 rows"])
def test_a_mamba_of_the_usual_sizes_takes_the_mixer_s_step(kernel_device, logits, monkeypatch, change):
    if is_emulated(kernel_device) and change not in (None, "a bias"):
        pytest.skip("each emulated variant takes seconds to build")
    sizes = {"state_size": 16, "intermediate_size": 512, "num_hidden_layers": 1, "initializer_range": 0.1}
    model, stock = pair(
        "Mamba", kernel_device, torch.bfloat16, **sizes, hidden_act="gelu" if change == "GELU" else "silu"
    )
    for each in (model, stock):
        mixer = each.backbone.layers[0].mixer
        if change == "a bias":
            mixer.x_proj.bias = torch.nn.Parameter(torch.ones_like(mixer.x_proj.weight[:, 0]))
        elif change == "4 bits":
            mixer.x_proj = ridgeline.nn.NVFP4Linear.from_linear(mixer.x_proj)
    monkeypatch.setattr(mixers, "mixer_step", step := mock.Mock(wraps=mixers.mixer_step))
    prompts = (PROMPTS * 2)[: 5 if change == "5 rows" else 2]
    tokens = model.generate(**batch(model, prompts), max_new_tokens=6)
    assert ridgeline.generation_fallback(model) is None
    assert step.called == (change is None)
    exact = forced(copy.deepcopy(stock).float(), prompts, tokens, 6)
    assert (logits() - exact).norm() < 2 * (forced(stock, prompts, tokens, 6) - exact).norm()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"max_new_tokens": None, "max_length": 15},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.1},  # which draws the padding token too
        {"eos_token_id": list(range(0, 96, 5))},
        {"eos_token_id": list(range(0, 96, 3)), "min_new_tokens": 5, "pad_token_id": 7},
        {"eos_token_id": list(range(0, 96, 3)), "min_length": 13},
        {"do_sample": True},
        {"do_sample": True, "num_return_sequences": 3, "temperature": 0.7, "top_k": 20, "top_p": 0.8},
        {"do_sample": True, "top_k": None, "min_p": 0.3, "repetition_penalty": 1.3},
        {"generation_config": transformers.GenerationConfig(repetition_penalty=2.0)},
        {"prefill_chunk_size": 4},
    ],
)
def test_options_are_honoured(real_device, options):
    assert_same(*pair("Llama", real_device), **options)


class Recorder:
    def __init__(self):
        self.heard = []

    def put(self, tokens):
        self.heard.append(tokens.tolist())

    def end(self):
        self.heard.append("end")


@pytest.mark.parametrize("options", [{}, {"no_repeat_ngram_size": 2}])
def test_a_streamer_hears_the_same(real_device, options):
    heard = []
    for each in pair("Llama", real_device):
        each.generate(
            **batch(each),
            max_new_tokens=30,
            eos_token_id=list(range(0, 96, 5)),
            streamer=(own := Recorder()),
            **options,
        )
        heard.append(own.heard)
    assert heard[0] == heard[1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam_search"),
        ({"no_repeat_ngram_size": 1}, "NoRepeatNGram"),
        ({"do_sample": True, "typical_p": 0.5}, "Typical"),
        ({"logits_processor": [lambda tokens, scores: -scores]}, "logits processor function"),
        ({"do_sample": True, "logits_processor": [transformers.TopKLogitsWarper(3, -1.0)], "top_k": 0}, "usual form"),
        ({"do_sample": True, "logits_processor": [transformers.TopPLogitsWarper(0.5)]}, "usual form"),
        ({"stopping_criteria": [lambda tokens, _: tokens[:, -1] % 2 == 0]}, "stopping criterion"),
        ({"return_dict_in_generate": True, "output_scores": True}, "return_dict_in_generate"),
        ({"use_cache": False}, "use_cache"),
        ({"cache_implementation": "static", "disable_compile": True}, "cache_implementation"),
        ({"position_ids": torch.arange(9).expand(3, 9) * 3}, "position_ids"),
        ({"prefix_allowed_tokens_fn": lambda *_: [4, 5]}, "prefix_allowed_tokens_fn"),
    ],
)
def test_other_options_take_transformers_loop(options, reason):
    assert_same(*pair("Llama"), reason, **options)


def test_other_inputs_take_transformers_loop():
    model, stock = pair("Llama")
    assert_same(model, stock, "padding on the left", {name: x.flip(1) for name, x in batch(model).items()})
    assert_same(model, stock, "inputs_embeds", {"inputs_embeds": torch.randn(1, 4, 64)})
    model.generate(**batch(model), max_new_tokens=3, past_key_values=(cache := transformers.DynamicCache()))
    assert (cache.get_seq_length(), ridgeline.generation_fallback(model)) == (11, "past_key_values is given")
    with pytest.raises(IndexError):
        model.generate(torch.tensor([[3, -1]]), max_new_tokens=3)
    with pytest.raises(ValueError, match="tempreture"):
        model.generate(**batch(model), tempreture=2.0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.model.layers[0].mlp.register_forward_hook(lambda _, __, y: -y), "hook"),
        (lambda m: setattr(m.model.norm, "forward", torch.neg), "replaced"),
        (lambda m: setattr(m.model, "norm", torch.nn.Tanh()), "model.norm is a torch"),
        (lambda m: setattr(m.model.layers[1].mlp, "act_fn", torch.nn.Tanh()), "activation"),
        (lambda m: setattr(m.model.layers[1].self_attn.train(), "attention_dropout", 0.5), "model.eval()"),
        (lambda m: m.model.layers.pop(1), "removed"),
        (lambda m: m(batch(m)["input_ids"], output_hidden_states=True), None),
        (lambda m: m.lm_head.weight.data.neg_(), None),
        (lambda m: setattr(m.model.layers[0].self_attn, "scaling", 9.0), None),
        (lambda m: m.model.rotary_emb.inv_freq.mul_(3), None),
        (lambda m: setattr(m.model.layers[0].self_attn, "o_proj", torch.nn.Tanh()), None),
        (nvfp4.quantize_model, None),
        (lambda m: nvfp4.quantize_model(m, rotation=16), None),
        (lambda m: m.cpu(), None),
    ],
)
def test_changes_after_a_call(real_device, change, reason):
    model, stock = pair("Llama", real_device)
    assert_same(model, stock)
    change(model), change(stock)
    assert_same(model, stock, reason)


@pytest.mark.parametrize(
    ("name", "weight"), [("Mamba", "backbone.layers.0.mixer.A_log"), ("Gemma", "model.norm.weight")]
)
def test_tables_follow_their_weights(real_device, name, weight):
    model, stock = pair(name, real_device)
    inputs = batch(model, PROMPTS[:1])
    before = assert_same(model, stock, inputs=inputs)
    for each in (model, stock):
        each.get_parameter(weight).data.mul_(-5)
    assert not torch.equal(assert_same(model, stock, inputs=inputs), before)


def test_adapters(real_device):
    peft = pytest.importorskip("peft")
    models, seen = [], set()
    for each in pair("Llama", real_device):
        torch.manual_seed(2)
        models.append(peft.get_peft_model(each, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)))
        models[-1].add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        models[-1].eval()
    for change in (lambda _: None, lambda m: m.set_adapter("other"), lambda m: m.base_model.disable_adapter_layers()):
        change(models[0]), change(models[1])
        seen.add(str(assert_same(*models)))
    assert len(seen) == 3


def test_prompt_tuning_takes_transformers_loop(recwarn):
    peft, models = pytest.importorskip("peft"), []
    for each in pair("Llama"):
        torch.manual_seed(2)
        models.append(peft.get_peft_model(each, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)))
    assert_same(*models, "prepare_inputs_for_generation")


@pytest.mark.parametrize(("threshold", "fallback"), [(6, None), (14, "longrope"), (21, None)])
def test_longrope(real_device, monkeypatch, threshold, fallback):
    monkeypatch.setattr(decoding, "_CHUNK", 4)
    sizes = {"original_max_position_embeddings": threshold, "max_position_embeddings": 64, "sliding_window": None}
    assert_same(*pair("Phi3", real_device, rope_parameters=dict(LONGROPE), **sizes), fallback)


@pytest.mark.parametrize(("threshold", "fallback"), [(6, "dynamic"), (14, "dynamic"), (21, None)])
def test_dynamic_rotary(threshold, fallback):
    rotary = {"rope_type": "dynamic", "factor": 8.0}
    assert_same(*pair("Llama", rope_parameters=rotary, max_position_embeddings=threshold), fallback)


def test_heads_without_a_kernel_take_transformers_loop(real_device):
    stock = make(head_dim=12).to(real_device)
    model = copy.deepcopy(stock)
    assert "multiples of 8" in ridgeline.accelerate(model).generation[""]
    assert_same(model, stock, "multiples of 8")


def test_copies_and_restore():
    model, stock = pair("Llama")
    assert_same(model, stock)
    assert inspect.signature(model.generate) == inspect.signature(stock.generate)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert copied.generate.model is copied
        assert_same(copied, stock)
    ridgeline.restore(model)
    assert "generate" not in vars(model)
    assert_same(model, stock, "accelerate has not")


def test_trained_weights(real_device, smol):
    stock = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32).to(real_device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol, padding_side="left")
    texts, model = ["The capital of France is", "DNA is made of four bases, which are called"], copy.deepcopy(stock)
    ridgeline.accelerate(model)
    assert_same(model, stock, inputs=tokenizer(texts, padding=True, return_tensors="pt").to(real_device))
    writer = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=real_device)
    model.generate.fallback = "not called"
    assert "Paris" in writer(texts[0], max_new_tokens=3, do_sample=False)[0]["generated_text"]
    assert ridgeline.generation_fallback(model) is None
