"""What servers and transformers make of a checkpoint, and what saving says about it."""

import copy
import pickle
import warnings

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from ridgeline.quantization import groups
from tests.quantization import models
from tests.quantization.models import logits, quantised_layers, transformers

ATTENTION = "model.layers.0.self_attn"


@pytest.mark.parametrize(
    ("together", "apart"),
    [
        ("q_proj k_proj v_proj", "o_proj"),
        ("q_proj.base_layer k_proj.base_layer v_proj.base_layer", "o_proj.base_layer"),
        ("query key value", "dense"),
        ("q k v", "o"),
        ("wq wk wv", "wo"),
        ("Wq Wk Wv", "dense"),
        ("linear_q linear_k linear_v", "linear_out linear_pos"),
        ("q_a_proj kv_a_proj_with_mqa", "q_b_proj kv_b_proj o_proj"),
        ("in_proj_qkv in_proj_z", "out_proj"),
        ("in_proj_a in_proj_b", "in_proj_qkvz"),
        ("gate_proj up_proj", "down_proj gate shared_expert_gate"),
        ("experts.3.w1 experts.3.w3", "experts.3.w2"),
        ("wi_0 wi_1", "wo"),
        ("c_fc_0 c_fc_1", "c_proj"),
        ("l1 l2", "l3"),
        ("w1 w2", "c_proj"),
    ],
)
def test_groups_in_each_naming(together, apart):
    names = [[f"up_blocks.{layer}.{name}" for name in part.split()] for layer in (0, 1) for part in (together, apart)]
    assert groups.joined(name for part in names for name in part) == names[::2]


@pytest.mark.parametrize("options", [{"search": False}, {"search": True, "rotation": 32}], ids=str)
def test_a_group_is_quantised_as_the_joined_matrix(real_device, options):
    model = models.make(intermediate_size=96).to(real_device)
    model.get_submodule(f"{ATTENTION}.v_proj").weight.data /= 5
    dense = copy.deepcopy(model)
    nvfp4.quantize_model(model, **options)
    for parent, roles in ((ATTENTION, "q k v"), ("model.layers.1.mlp", "gate up"), (ATTENTION, "o")):
        names = [f"{parent}.{role}_proj" for role in roles.split()]
        whole = nvfp4.quantize(torch.cat([dense.get_submodule(name).weight for name in names]), **options)
        layers = [model.get_submodule(name) for name in names]
        (scale,) = {layer.global_scale.item() for layer in layers}
        assert scale == pytest.approx(whole.global_scale.item(), rel=1e-6)
        joined = nvfp4.NVFP4Tensor(*(torch.cat([getattr(x, p) for x in layers]) for p in ("codes", "scales")), scale)
        assert (joined.dequantize() - whole.dequantize()).norm() < 1e-2 * whole.dequantize().norm()


def said_on_saving(model, folder):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        nvfp4.save_model(model, folder)
    return [str(each.message) for each in said if each.category is nvfp4.CheckpointWarning]


def is_right_in_transformers(model, folder):
    pytest.importorskip("compressed_tensors")
    try:
        found = logits(transformers.AutoModelForCausalLM.from_pretrained(folder)).float()
    except AttributeError:
        return False
    return bool((found - logits(model)).norm() < 0.05 * found.norm())


@pytest.mark.parametrize(
    ("kind", "changes", "options", "expected"),
    [
        ("Llama", {}, {}, []),
        ("Llama", {}, {"share_scales": False}, ["vLLM will give wrong results: it keeps one global scale for"]),
        ("Llama", {}, {"skip": ["k_proj"]}, [f"vLLM will refuse this checkpoint: it joins {ATTENTION}.q_proj"]),
        ("Llama", {}, {"rotation": 16}, ["transformers ignores this checkpoint's rotations", "tensor parallelism"]),
        ("Qwen2", {"num_key_value_heads": 2}, {"rotation": 16}, ["transformers ignores", "rotated and has a bias"]),
        ("Mamba", {"intermediate_size": 128}, {}, ["transformers cannot load this checkpoint"]),
        ("Llama4Text", models.MIXTURES["Llama4Text"], {}, []),
        ("Llama4Text", models.MIXTURES["Llama4Text"], {"skip": ["experts"]}, []),
        ("Mixtral", models.MIXTURES["Mixtral"], {}, ["transformers loads 4-bit experts without their global scales"]),
        ("Mixtral", models.MIXTURES["Mixtral"], {"skip": ["experts"]}, []),
    ],
)
def test_saving_names_each_reader_that_would_go_wrong(tmp_path, kind, changes, options, expected):
    model = models.make(kind, torch.bfloat16, **changes)
    nvfp4.quantize_model(model, search=False, **options)
    said = said_on_saving(model, tmp_path)
    assert len(said) == len(expected) and all(map(str.__contains__, said, expected)), said
    assert torch.equal(logits(nvfp4.load_model(tmp_path)), logits(model))
    assert is_right_in_transformers(model, tmp_path) != any(line.startswith("transformers") for line in said)


@pytest.mark.parametrize("kind", ["Gemma3", "Llava", "Llama4", "Qwen2_5_VL", "Mistral3"])
def test_a_vision_model_keeps_its_tower_dense_and_opens_in_transformers(tmp_path, kind):
    pytest.importorskip("compressed_tensors")
    model = models.vision(kind, torch.bfloat16)
    report = nvfp4.quantize_model(model, search=False)
    assert report.replaced and all("language_model" in name for name in report.replaced)
    assert said_on_saving(model, tmp_path) == []
    other, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert (logits(other) - logits(model)).norm() < 0.03 * logits(model).norm()
    assert any("vis" in name for name in nvfp4.quantize_model(model, search=False, towers=True).replaced)
    said_on_saving(model, tmp_path)
    assert torch.equal(logits(nvfp4.load_model(tmp_path)), logits(model))


@pytest.fixture
def model():
    model = models.make(tie_word_embeddings=True)
    nvfp4.quantize_model(model, search=False)
    return model


def test_save_pretrained_writes_the_real_checkpoint(model, tmp_path):
    ridgeline.accelerate(model)
    generator_state = torch.get_rng_state()
    model.save_pretrained(tmp_path / "0", max_shard_size="20KB")
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert (tmp_path / "0" / "model.safetensors.index.json").exists()
    nvfp4.load_model(tmp_path / "0").save_pretrained(tmp_path / "1")
    for folder, twin in (("2", copy.deepcopy(model)), ("3", pickle.loads(pickle.dumps(model)))):
        twin.model.norm.weight.data *= 2
        twin.save_pretrained(tmp_path / folder)
    for folder, factor in (("0", 1), ("1", 1), ("2", 2), ("3", 2)):
        torch.testing.assert_close(logits(nvfp4.load_model(tmp_path / folder)), factor * logits(model))


def test_save_pretrained_honours_or_refuses_each_argument(model, tmp_path):
    state = model.state_dict() | {"model.norm.weight": 2 * model.model.norm.weight}
    model.save_pretrained(tmp_path / "given", state_dict=state)
    torch.testing.assert_close(logits(nvfp4.load_model(tmp_path / "given")), 2 * logits(model))
    model.save_pretrained(tmp_path / "none", is_main_process=False)
    for arguments, message in (
        ({"state_dict": {}}, "state_dict lacks model.embed_tokens.weight"),
        ({"state_dict": state | {"other": torch.ones(1)}}, "state_dict has other"),
        ({"variant": "fp16"}, "has no variant"),
        ({"push_to_hub": True}, "call model.push_to_hub"),
    ):
        with pytest.raises(ValueError, match=message):
            model.save_pretrained(tmp_path / "none", **arguments)
    assert not (tmp_path / "none").exists()


def test_trainer_saves_a_model_that_loads(model, tmp_path):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, learning_rate=0.1, report_to=[])
    before, rows = logits(model), [{"input_ids": row, "labels": row} for row in models.TOKENS]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    loaded = nvfp4.load_model(tmp_path / "checkpoint-1")
    assert len(quantised_layers(loaded)) == 14
    assert torch.equal(logits(loaded), logits(model.eval())) and not torch.equal(logits(loaded), before)


def test_an_adapter_is_still_saved_alone(model, tmp_path):
    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists() and not (tmp_path / "model.safetensors").exists()
