"""`accelerate` on transformers' models. The oracle is the unpatched model's one-pass forward on the CPU."""

import copy
import inspect
import json
import pickle
from pathlib import Path

import pytest
import torch

import ridgeline
from tests.common import assert_accurate

transformers = pytest.importorskip("transformers", minversion="5.17")
TEXT = Path(__file__).parents[2] / "LICENSE"
families = pytest.mark.parametrize("family", ["Mamba", "FalconMamba", "Jamba"])


def build(family, **options):
    sizes = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "eos_token_id": None, "pad_token_id": 0}
    if family == "Jamba":
        sizes |= {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
        sizes |= {
            "intermediate_size": 48,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "use_mamba_kernels": False,
        }
    config = getattr(transformers, f"{family}Config")(**sizes, initializer_range=0.3, **options)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("conv1d.bias"):  # it starts at zero, where the mask after the convolution would not matter
            parameter.data.normal_()
    return model


def accelerated(model, device):
    model = copy.deepcopy(model).to(device)
    assert ridgeline.accelerate(model).replaced
    return model


def mixers(model):
    return [module for module in model.modules() if hasattr(module, "A_log")]


def new_cache(model):
    """Return the keyword of the model's cache, with an empty cache."""
    parameters = inspect.signature(model.forward).parameters
    name = next(name for name in ("cache", "cache_params", "past_key_values") if name in parameters)
    return {name: transformers.DynamicCache(config=model.config)}


@families
def test_logits_and_gradients(device, family):
    model, tokens = build(family).train(), torch.randint(1, 256, (2, 70))
    fast = accelerated(model, device)
    found, expected = fast(tokens.to(device), labels=tokens.to(device)), model(tokens, labels=tokens)
    assert_accurate(found.logits.cpu(), expected.logits.double())
    for output in (found, expected):
        output.loss.backward()
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            torch.testing.assert_close(fast.get_parameter(name).grad.cpu(), parameter.grad, atol=2e-5, rtol=1e-3)


@families
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_with_left_padding(real_device, family, beams):
    model, tokens = build(family), torch.randint(1, 256, (2, 9))
    tokens[0, :7] = 0
    options = {"max_new_tokens": 8, "num_beams": beams, "do_sample": False}
    on_device = tokens.to(real_device)
    found = accelerated(model, real_device).generate(on_device, attention_mask=(on_device > 0).long(), **options)
    for row, prompt in zip(found.cpu(), (tokens[:1, 7:], tokens[1:]), strict=True):
        assert row[9:].tolist() == model.generate(prompt, use_cache=False, **options)[0, -8:].tolist()


@families
@torch.no_grad()
def test_prefill_in_chunks_then_steps(device, family):
    model, tokens = build(family), torch.randint(1, 256, (2, 40))
    fast, cache = accelerated(model, device), new_cache(model)
    logits = [fast(chunk.to(device), use_cache=True, **cache).logits for chunk in tokens.split([2, 1, 30, 5, 1, 1], 1)]
    assert_accurate(torch.cat(logits, 1).cpu(), model(tokens).logits.double())
    (layer, *_) = next(iter(cache.values())).layers
    assert getattr(layer, "cumulative_length_linear", 40) == 40


@torch.no_grad()
def test_a_compiled_decode_step(real_device):
    torch.compiler.reset()
    model, tokens = build("Mamba"), torch.randint(1, 256, (2, 9))
    fast, cache = accelerated(model, real_device), new_cache(model)
    first, *rest = tokens.to(real_device).split([6, 1, 1, 1], 1)
    compiled = torch.compile(fast.forward, fullgraph=True, backend="aot_eager")
    logits = [fast(first, use_cache=True, **cache).logits, *(compiled(t, use_cache=True, **cache).logits for t in rest)]
    assert_accurate(torch.cat(logits, 1).cpu(), model(tokens).logits.double())


def test_generation_with_a_chunked_prefill():
    model, tokens = build("Jamba"), torch.randint(1, 256, (2, 21))
    found = accelerated(model, "cpu").generate(tokens, max_new_tokens=6, do_sample=False, prefill_chunk_size=8)
    assert torch.equal(found, model.generate(tokens, max_new_tokens=6, do_sample=False, use_cache=False))


@torch.no_grad()
def test_a_cache_passes_between_patched_and_unpatched():
    model, tokens = build("Mamba"), torch.randint(1, 256, (2, 12))
    models, cache = (model, accelerated(model, "cpu")), new_cache(model)
    chunks = enumerate(tokens.split([6, 1, 1, 3, 1], 1))
    logits = [models[i % 2](chunk, use_cache=True, **cache).logits for i, chunk in chunks]
    assert_accurate(torch.cat(logits, 1), model(tokens).logits.double())


@torch.no_grad()
def test_a_recording_cache_rolls_back():
    model, tokens = build("Mamba"), torch.randint(1, 256, (1, 12))
    fast, keyword = accelerated(model, "cpu"), new_cache(model)
    (cache,) = keyword.values()
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        pytest.skip("this transformers cannot roll a recurrent state back")
    fast(tokens[:, :2], use_cache=True, **keyword)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    fast(torch.cat([tokens[:, 2:7], tokens[:, :3]], 1), use_cache=True, **keyword)
    cache.crop(-3)
    fast(tokens[:, :1], use_cache=True, **keyword)
    cache.crop(-1)
    assert_accurate(fast(tokens[:, 7:], use_cache=True, **keyword).logits, model(tokens).logits[:, 7:].double())


def test_training_on_real_text_follows_the_unpatched_loss(real_device):
    text, model = torch.tensor(list(TEXT.read_bytes())), build("Mamba").train()
    batches = text.unfold(0, 48, 1)[torch.randint(len(text) - 48, (40, 4))]

    def train(model):
        optimiser, losses = torch.optim.AdamW(model.parameters(), 5e-3), []
        for batch in batches.to(model.device):
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.item())
        return losses

    found, expected = train(accelerated(model, real_device)), train(model)
    assert found == pytest.approx(expected, rel=1e-3)
    assert sum(found[-5:]) < 0.7 * sum(found[:5])


@pytest.mark.parametrize(
    "options", [{"hidden_act": "gelu"}, {"use_conv_bias": False, "use_bias": True, "conv_kernel": 3}], ids=str
)
@torch.no_grad()
def test_other_configurations(options):
    model, tokens = build("Mamba", **options), torch.randint(1, 256, (2, 9))
    fast, cache = accelerated(model, "cpu"), new_cache(model)
    logits = [fast(chunk, use_cache=True, **cache).logits for chunk in tokens.split([8, 1], 1)]
    assert_accurate(torch.cat(logits, 1), model(tokens).logits.double())


@families
def test_bf16_autocast_with_gradient_checkpointing(real_device, family):
    model, tokens = build(family).train(), torch.randint(1, 256, (2, 70))
    fast = accelerated(model, real_device)
    fast.gradient_checkpointing_enable()
    with torch.autocast(real_device.type, torch.bfloat16):
        loss = fast(tokens.to(real_device), labels=tokens.to(real_device), use_cache=False).loss
    loss.backward()
    assert loss.item() == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=0.02)
    assert all(mixer.A_log.grad.isfinite().all() and mixer.A_log.grad.any() for mixer in mixers(fast))


def test_adapters_and_hooks_on_the_projections_keep_working():
    model, tokens = build("Mamba"), torch.randint(1, 256, (2, 9))
    for name in ("in_proj", "x_proj", "out_proj"):
        getattr(mixers(model)[0], name).register_forward_hook(lambda _layer, _inputs, output: 1.5 * output[:, :, :])
    fast = accelerated(model, "cpu")
    mixers(fast)[1].dt_proj = torch.nn.Sequential(mixers(fast)[1].dt_proj)
    cache = new_cache(model)
    logits = [fast(chunk, use_cache=True, **cache).logits for chunk in tokens.split([8, 1], 1)]
    assert_accurate(torch.cat(logits, 1), model(tokens).logits.double())


@pytest.mark.parametrize("patch_first", [False, True])
@torch.no_grad()
def test_offloaded_weights(monkeypatch, patch_first):
    big_modeling = pytest.importorskip("accelerate.big_modeling")
    model, tokens = build("Mamba"), torch.randint(1, 256, (2, 9))
    expected = model(tokens).logits.double()
    if patch_first:
        ridgeline.accelerate(model)
    big_modeling.cpu_offload(model, torch.device("cpu"))
    assert len(ridgeline.accelerate(model).replaced) == 2
    with monkeypatch.context() as patch:
        patch.setattr(type(mixers(model)[0]), "forward", None)
        assert_accurate(model(tokens).logits, expected)
    assert mixers(model)[0].conv1d.weight.is_meta
    assert len(ridgeline.restore(model).restored) == 2
    assert torch.equal(model(tokens).logits.double(), expected)


def test_the_report_and_what_is_left_alone(monkeypatch):
    model = build("Jamba")
    report = ridgeline.accelerate(model)
    assert report.replaced["model.layers.0.mamba"] == "Mamba mixer, 16 states"
    assert report.replaced["model.layers.0.feed_forward"] == "fused MLP, silu"
    assert report.left["model.layers.1.self_attn"].startswith("attention")
    assert list(ridgeline.restore(model).restored) == list(report.replaced)

    (mixer,) = mixers(model)
    mixer.conv1d = torch.nn.Sequential(mixer.conv1d)
    assert "its conv1d is a Sequential" in str(ridgeline.accelerate(mixer))
    mixer.__class__ = type("Custom", (type(mixer),), {})
    assert "a subclass" in str(ridgeline.accelerate(mixer))
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    assert "needs transformers 5.17 or newer, and this is 4.57.1" in str(ridgeline.accelerate(mixer))


def test_saving_and_pickling(tmp_path):
    model, tokens = build("Mamba"), torch.randint(1, 256, (2, 9))
    fast = accelerated(model, "cpu")
    fast.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(tokens).logits, model(tokens).logits)
    stored = pickle.dumps(fast)
    assert b"ridgeline.integrations.transformers" in stored and b"mixer_forward" in stored  # so neither may move
    assert torch.equal(pickle.loads(stored)(tokens).logits, fast(tokens).logits)


def test_the_example(tmp_path, monkeypatch, capsys):
    import mamba_speed

    monkeypatch.setitem(mamba_speed.SIZES, "tiny", {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 256})
    arguments = ["--size", "tiny", "--batch", "2", "--length", "32", "--steps", "2", "--new-tokens", "3"]
    mamba_speed.main([str(TEXT), *arguments, "--json", str(tmp_path / "speed.json")])
    before, after = json.loads((tmp_path / "speed.json").read_text())["runs"]
    assert after["losses"] == pytest.approx(before["losses"], rel=0.01)
    assert "ridgeline" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="bytes, fewer than --length"):
        mamba_speed.main([str(TEXT), "--length", "20000"])
    with pytest.raises(SystemExit, match="2"):
        mamba_speed.main([str(tmp_path / "speed.json"), "--json", str(tmp_path / "speed.json")])
    assert "would overwrite" in capsys.readouterr().err
