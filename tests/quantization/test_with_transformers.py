"""`from_pretrained` with `NVFP4Config`, device maps, `dequantize_model`, and peft from the start to a merged model."""

import copy
import io
import pickle
import weakref

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from ridgeline.quantization import hf_quantizer, placement
from tests.common import DATA
from tests.quantization import models
from tests.quantization.models import logits, quantised_layers, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::ridgeline.nvfp4.CheckpointWarning")
MIXED = DATA / "other-writers" / "modelopt-0.49.0-qwen3-moe-mixed"


def on_load(folder, options=(), **keywords):
    config = nvfp4.NVFP4Config(**dict(options))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **keywords)


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("Llama", {"tie_word_embeddings": True, "attention_bias": True}, {}),
        ("Llama", {}, {"skip": "k_proj", "rotation": 16, "search": False}),
        ("Llama", {}, {"share_scales": False}),
        ("Mamba", {"intermediate_size": 128}, {}),
        *((kind, models.MIXTURES[kind], {}) for kind in ("Mixtral", "NemotronH", "Llama4Text")),
    ],
)
def test_quantising_while_loading_gives_the_same_model(real_device, tmp_path, kind, changes, options):
    models.make(kind, torch.bfloat16, **changes).save_pretrained(tmp_path / "dense")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", device_map=real_device)
    report = nvfp4.quantize_model(expected, **options)
    model = on_load(tmp_path / "dense", options, device_map=real_device)
    assert model.hf_quantizer.report == report
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path / "small")
    assert torch.equal(logits(nvfp4.load_model(tmp_path / "small", device=real_device)), logits(expected))

    model.dequantize().save_pretrained(tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert not hasattr(again.config, "quantization_config")
    assert (logits(again) - logits(expected)).norm() < 0.05 * logits(expected).norm()


def test_only_a_group_of_dense_weights_exists_at_a_time(tmp_path, monkeypatch):
    models.make(num_hidden_layers=4).save_pretrained(tmp_path)
    seen, alive, receive = [], [], hf_quantizer._Loading.receive

    def counting(self, key, dense):
        seen.append(weakref.ref(dense))
        alive.append(sum(each() is not None for each in seen))
        return receive(self, key, dense)

    monkeypatch.setattr(hf_quantizer._Loading, "receive", counting)
    on_load(tmp_path)
    assert len(seen) == 28 and max(alive) <= 4


def test_what_cannot_be_quantised_on_loading_is_named(tmp_path):
    model = models.make()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight holds a NaN or an infinity"):
        on_load(tmp_path)
    with pytest.raises(ValueError, match="matches no linear layer"):
        on_load(tmp_path, {"skip": ["nothing"]})
    with pytest.raises(ValueError, match=r"is already quantised; open it with ridgeline\.nvfp4\.load_model"):
        on_load(MIXED)
    with pytest.raises(ValueError, match="puts lm_head on the disk"):
        on_load(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})
    with pytest.raises(ValueError, match="expected a power of two"):
        nvfp4.NVFP4Config(rotation=12)


@pytest.fixture
def saved(tmp_path):
    """A mixture's dense and 4-bit folders, and the latter's logits."""
    model = models.mixture("Qwen3Moe", num_hidden_layers=4)
    model.save_pretrained(tmp_path / "dense")
    nvfp4.quantize_model(model, search=False)
    nvfp4.save_model(model, tmp_path / "small")
    return tmp_path / "dense", tmp_path / "small", logits(model)


def test_a_device_map_goes_by_the_4_bit_sizes(saved):
    dense, small, expected = saved
    room = {"cpu": (dense / "model.safetensors").stat().st_size // 2}
    assert torch.equal(logits(nvfp4.load_model(small, device_map="auto", max_memory=room)), expected)
    assert torch.equal(logits(on_load(dense, {"search": False}, device_map="auto", max_memory=room)), expected)
    for options, message in (
        ({"device_map": "auto", "max_memory": {"cpu": 70000}}, "on the disk"),
        ({"device_map": {"model": "cpu"}}, "gives lm_head.weight no device"),
        ({"max_memory": room}, "max_memory needs a device_map"),
        ({"device": "cuda", "device_map": "auto"}, "pass one of them"),
    ):
        with pytest.raises(ValueError, match=message):
            nvfp4.load_model(small, **options)
    assert placement.device_of("a.b.10.c", {"a.b.1": "meta", "a": "cpu"}).type == "cpu"


@pytest.mark.gpu
@pytest.mark.parametrize("quantises", [False, True])
def test_a_model_larger_than_the_gpu(saved, quantises):
    dense, small, expected = saved
    options = {"device_map": "auto", "max_memory": {0: 120_000, "cpu": "1GiB"}}
    model = on_load(dense, {"search": False}, **options) if quantises else nvfp4.load_model(small, **options)
    assert set(model.hf_device_map.values()) == {0, "cpu"}
    for _ in range(2):
        torch.testing.assert_close(logits(model), expected, rtol=1e-3, atol=1e-3)
        assert model.model.layers[3].mlp.experts.up_codes.is_meta
    assert model.generate(models.TOKENS.cuda(), max_new_tokens=3, min_new_tokens=3).shape == (2, 15)
    with pytest.raises(ValueError, match="an offloaded model cannot be dequantised"):
        nvfp4.dequantize_model(model)


def test_dequantising_follows_the_model_s_dtype_and_undoes_rotations():
    model = models.make()
    nvfp4.quantize_model(model, rotation=16, search=False)
    expected, narrow = logits(model), copy.deepcopy(model).bfloat16()
    ridgeline.accelerate(model)
    nvfp4.dequantize_model(model), nvfp4.dequantize_model(narrow)
    torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)
    assert {parameter.dtype for parameter in narrow.parameters()} == {torch.bfloat16}
    assert model.state_dict().keys() == models.make().state_dict().keys()


def test_a_layer_s_weight_is_saved_without_the_layer():
    layer, file = ridgeline.nn.NVFP4Linear.from_linear(torch.nn.Linear(16, 4)), io.BytesIO()
    torch.save(layer.weight, file)
    found = torch.load(io.BytesIO(file.getvalue()))
    assert type(found) is nvfp4.NVFP4Tensor and torch.equal(found.dequantize(), layer.dequantize())


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("kind", ["nvfp4", "rotated", "fp8"])
def test_merging_keeps_what_the_adapters_do(real_device, tmp_path, kind, use_dora, safe_merge):
    model = nvfp4.load_model(MIXED) if kind == "fp8" else models.make()
    nvfp4.quantize_model(model.to(real_device), search=False, rotation=16 if kind == "rotated" else None)
    tokens, dense = models.TOKENS.to(real_device) % 32, copy.deepcopy(model)
    nvfp4.dequantize_model(dense)
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], use_dora=use_dora, init_lora_weights=False)
    tuned, twin = (peft.get_peft_model(each, config) for each in (model, dense))
    peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(tuned))
    expected = twin(tokens).logits
    torch.testing.assert_close(tuned(tokens).logits, expected, rtol=1e-3, atol=1e-3)
    assert not isinstance(copy.deepcopy(tuned).unload().model.layers[0].self_attn.q_proj.weight, torch.Tensor)

    merged = tuned.merge_and_unload(safe_merge=safe_merge)
    assert type(merged.model.layers[0].self_attn.q_proj) is torch.nn.Linear
    merged.save_pretrained(tmp_path)
    torch.testing.assert_close(
        nvfp4.load_model(tmp_path, device=real_device)(tokens).logits, expected, rtol=1e-3, atol=1e-3
    )


def test_a_model_that_is_merged_everywhere_saves_as_a_dense_one(tmp_path):
    models.make().save_pretrained(tmp_path / "dense")
    tuned = peft.get_peft_model(on_load(tmp_path / "dense"), peft.LoraConfig(target_modules="all-linear"))
    expected, merged = logits(tuned), tuned.merge_and_unload()
    assert not quantised_layers(merged)
    merged.save_pretrained(tmp_path / "merged")
    found = logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("targets", "use_dora"), [("all-linear", False), (["q_proj", "v_proj"], True)])
def test_trainer_from_a_dense_folder_to_a_saved_adapter(real_device, saved, tmp_path, targets, use_dora):
    dense, small, before = saved
    config = peft.LoraConfig(target_modules=targets, use_dora=use_dora, task_type="CAUSAL_LM")
    tuned = peft.get_peft_model(on_load(dense, {"search": False}, device_map=real_device), config)
    options = {"max_steps": 3, "learning_rate": 0.02, "gradient_checkpointing": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        tmp_path / "run", use_cpu=real_device.type == "cpu", report_to=[], **options
    )
    trainer = transformers.Trainer(
        tuned, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in models.TOKENS]
    )
    trainer.train()
    assert trainer.state.log_history[2]["loss"] < trainer.state.log_history[0]["loss"]
    trainer.save_model(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(nvfp4.load_model(small, device=real_device), tmp_path / "adapter")
    torch.testing.assert_close(logits(loaded), logits(tuned.eval()), rtol=1e-3, atol=1e-3)
    assert (logits(loaded) - before).norm() > 0.05 * before.norm()
