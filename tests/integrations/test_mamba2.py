"""The six Mamba-2 architectures after `accelerate`, against transformers' own PyTorch path."""

import copy
import pickle

import pytest
import torch
from packaging.version import Version

import ridgeline
from ridgeline import nvfp4
from tests.common import assert_accurate
from tests.integrations.architectures import MAMBA2, build
from tests.integrations.test_architectures import results
from tests.integrations.test_generate import PROMPTS, assert_same, batch, forced, logits  # noqa: F401 (a fixture)
from tests.integrations.test_packed_batches import SOURCES, flattened
from tests.quantization.models import TOKENS, transformers

VARIANTS = [
    *((name, {}) for name in MAMBA2),
    ("FalconH1", {"mamba_rms_norm": False}),
    ("FalconH1", {"mamba_norm_before_gate": False}),
    ("GraniteMoeHybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
    ("NemotronH", {"moe_latent_size": None}),
    ("Zamba2", {"use_shared_attention_adapter": False, "use_mem_rope": False}),
]
architectures = pytest.mark.parametrize("name", MAMBA2)


def prompts_of(model):
    """Falcon-H1's own step fails on several rows in transformers 5.17 and 5.20, and works in 5.27."""
    is_broken = model.config.model_type == "falcon_h1" and Version(transformers.__version__) < Version("5.27")
    return batch(model, PROMPTS[:1] if is_broken else PROMPTS)


def pair(name, device, dtype=torch.float32, **changes):
    stock = build(name, dtype, **changes).to(device)
    ridgeline.accelerate(model := copy.deepcopy(stock))
    return model, stock


@pytest.mark.parametrize(("name", "changes"), VARIANTS)
def test_both_loops_give_transformers_tokens_and_logits(real_device, logits, name, changes):  # noqa: F811
    model, stock = pair(name, real_device, **changes)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    expected, slow = (
        torch.stack(each.generate(**prompts_of(each), **options).logits, 1).cpu() for each in (stock, model)
    )
    assert_same(model, stock, inputs=prompts_of(model), max_new_tokens=6)
    torch.testing.assert_close([logits(), slow], [expected, expected], rtol=1e-3, atol=1e-3)


@architectures
def test_padding_and_training_mode(real_device, name):
    found = []
    for each in pair(name, real_device):
        inputs = batch(each.train())
        real = each(**inputs, use_cache=False).logits[inputs["attention_mask"] == 1]
        found.append((real, torch.autograd.grad(real.square().mean(), list(each.parameters()), materialize_grads=True)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-4)


@architectures
def test_packed_texts_get_their_own_logits_and_gradients(real_device, name):
    (model, stock), texts = pair(name, real_device), [torch.randint(1, 96, (length,)) for length in (9, 1, 20)]
    alone = torch.cat([stock(text[None].to(real_device), use_cache=False).logits[0] for text in texts])
    for source in SOURCES:
        inputs = flattened(texts, source, real_device)
        torch.testing.assert_close(model(**inputs).logits[0], alone, rtol=1e-3, atol=2e-4)
    model.train().gradient_checkpointing_enable()
    found = [
        torch.autograd.grad(y.square().mean(), list(each.parameters()), materialize_grads=True)
        for each, y in ((model, model(**inputs).logits), (stock, alone))
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-4)


@architectures
def test_adapters_on_4_bit_layers(real_device, name):
    peft, found = pytest.importorskip("peft"), []
    for each in pair(name, real_device):
        nvfp4.quantize_model(each, search=False)
        torch.manual_seed(0)
        adapted = peft.get_peft_model(each, peft.LoraConfig(target_modules=["in_proj"], init_lora_weights=False)).eval()
        tokens = TOKENS.to(real_device)
        trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(adapted(input_ids=tokens, labels=tokens, use_cache=False).loss, trained)
        found.append((gradients, adapted.generate(**prompts_of(each), max_new_tokens=4)))
        assert ridgeline.generation_fallback(adapted) is None or len(found) == 2
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-4)


@architectures
@pytest.mark.gpu
def test_the_kernels_in_16_bits(logits, name):  # noqa: F811
    experts = {"NemotronH": {"num_experts_per_tok": 4}, "GraniteMoeHybrid": {"num_experts_per_tok": 4}}  # no choice
    model, stock = pair(name, "cuda", torch.bfloat16, **experts.get(name, {}))
    exact, tokens, found = copy.deepcopy(stock).float(), torch.randint(96, (2, 200), device="cuda"), []
    for each in (model, exact, stock):
        output = each(tokens, labels=tokens, use_cache=False)
        gradients = torch.autograd.grad(output.loss, list(each.parameters()), materialize_grads=True)
        found.append((output.logits.double(), torch.cat([gradient.flatten() for gradient in gradients]).double()))
    for each in zip(*found, strict=True):
        assert_accurate(*each)

    for module in (*model.modules(), *exact.modules(), *stock.modules()):  # a step has no limit, unlike a whole pass
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.0, torch.inf)
    tokens = model.generate(**batch(model), max_new_tokens=6)
    assert ridgeline.generation_fallback(model) is None
    assert_accurate(logits(), forced(exact, PROMPTS, tokens, 6).double(), forced(stock, PROMPTS, tokens, 6))


def test_hooks_pickles_and_compile():
    (model, stock), seen = pair("Mamba2", "cpu"), []
    torch.testing.assert_close(results(pickle.loads(pickle.dumps(model))), results(model))
    mixer, x = model.backbone.layers[0].mixer, torch.randn(2, 9, 64)
    torch.testing.assert_close(torch.compile(mixer, fullgraph=True, backend="aot_eager")(x), mixer(x))
    for layer in (mixer.in_proj, mixer.norm, mixer.out_proj):
        layer.register_forward_hook(lambda layer, *_: seen.append(layer))
    torch.testing.assert_close(results(model), results(stock), rtol=1e-3, atol=2e-4)
    assert seen == [mixer.in_proj, mixer.norm, mixer.out_proj]
    assert "its activation is gelu" in str(ridgeline.accelerate(build("Mamba2", hidden_act="gelu")))


@torch.no_grad()
def test_a_cache_goes_on_in_chunks():
    (model, stock), found = pair("Bamba", "cpu"), []
    for each in (model, stock):
        cache = each(TOKENS[:, :5], use_cache=True).past_key_values
        positions = torch.arange(5, 12)[None]
        found.append(each(TOKENS[:, 5:], position_ids=positions, past_key_values=cache, use_cache=True).logits)
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-4)


@torch.no_grad()
def test_a_recording_cache_rolls_back():
    model, stock = pair("Mamba2", "cpu", time_step_limit=(0.0, torch.inf))
    cache = transformers.DynamicCache(config=model.config)
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        pytest.skip("this transformers cannot roll a recurrent state back")
    model(TOKENS[:, :2], cache=cache)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    model(torch.cat([TOKENS[:, 2:7], TOKENS[:, :3]], 1), cache=cache)
    cache.crop(-3)
    torch.testing.assert_close(
        model(TOKENS[:, 7:], cache=cache).logits, stock(TOKENS).logits[:, 7:], rtol=1e-3, atol=2e-4
    )
