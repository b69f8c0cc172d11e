"""save_model and load_model: round trips, damaged files and failed saves."""

import os
from itertools import count

import pytest
import torch

from ridgeline import nvfp4
from ridgeline.bench import timing
from ridgeline.nn import NVFP4Linear
from tests.common import DATA
from tests.ops.nvfp4.common import E4M3, sixes
from tests.quantization import models
from tests.quantization.models import LAYER, edit_json, edit_tensors, logits, quantised_layers, safetensors, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::ridgeline.nvfp4.CheckpointWarning")  # test_other_readers checks it

SHARDED = {"max_shard_bytes": 20000}


def quantised(*arguments, **changes):
    model = models.make(*arguments, **changes)
    nvfp4.quantize_model(model, search=False)
    return model


@pytest.fixture
def folder(tmp_path):
    nvfp4.save_model(quantised(), tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("kind", "dtype", "changes"),
    [
        ("Llama", torch.bfloat16, {"tie_word_embeddings": True}),
        ("Qwen2", torch.float16, {"num_key_value_heads": 2}),
        ("Gemma3Text", torch.float32, {"head_dim": 16}),
        ("GPTNeoX", torch.float32, {}),
        ("Mixtral", torch.float32, {"num_key_value_heads": 2}),
        ("Mamba", torch.bfloat16, {"intermediate_size": 128, "time_step_rank": 16}),
        ("Mamba2", torch.float32, {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 16, "chunk_size": 8}),
    ],
)
def test_a_round_trip_changes_no_bit(real_device, tmp_path, kind, dtype, changes):
    model = quantised(kind, dtype, **changes).to(real_device)
    model.generation_config.temperature = 0.6
    nvfp4.save_model(model, tmp_path / "new" / "model", **SHARDED)
    loaded = nvfp4.load_model(tmp_path / "new" / "model", device=real_device)
    assert type(loaded) is type(model)
    assert quantised_layers(loaded).keys() == quantised_layers(model).keys() != set()
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.generation_config.temperature == 0.6


def test_another_dtype(folder):
    model = nvfp4.load_model(folder, dtype=torch.bfloat16)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert model.get_submodule(LAYER).global_scale.dtype == model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_loading_never_expands_the_weights(tmp_path):
    model = quantised(dtype=torch.bfloat16, hidden_size=256, intermediate_size=512, num_hidden_layers=8)
    nvfp4.save_model(model, tmp_path)
    held = timing.peak_bytes(lambda: nvfp4.load_model(tmp_path), torch.device("cpu"))
    assert held < 2.2 * model.get_memory_footprint()  # the file's mapping and its copy; 16 bits would be 3.5 more


def test_a_checkpoint_of_the_first_release_opens():
    model = nvfp4.load_model(DATA / "nvfp4-checkpoint")
    assert model(torch.tensor([[1, 2, 3]])).logits[0, -1, :3].tolist() == pytest.approx(
        [0.0, -0.74948, 0.26763], abs=1e-4
    )


@pytest.mark.parametrize(
    ("method", "names", "value"),
    [
        ({}, ("weight_packed", "weight_global_scale"), 3584.0),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, ("weight", "weight_scale_2"), 1 / 3584),
    ],
)
def test_the_name_decides_between_divisor_and_multiplier(tmp_path, method, names, value):
    model = models.make(intermediate_size=16)
    model.set_submodule(LAYER, NVFP4Linear.from_weight(weight := sixes(64, 16, 448.0, 1.0, "cpu")))
    nvfp4.save_model(model, tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config["quantization_config"].update(method))
    parts = dict.fromkeys(("weight_packed", "weight_global_scale")) | {"input_scale": torch.ones(())}
    parts |= dict(zip(names, (weight.codes, torch.tensor(value)), strict=True))
    edit_tensors(tmp_path, {f"{LAYER}.{name}": tensor for name, tensor in parts.items()})
    assert nvfp4.load_model(tmp_path).get_submodule(LAYER)(torch.ones(16)).tolist() == pytest.approx([12] * 64)


def test_a_divisor_for_each_row_loads_and_cannot_be_saved(folder):
    edit_tensors(folder, {f"{LAYER}.weight_global_scale": torch.arange(1.0, 65)[:, None]})
    model = nvfp4.load_model(folder)
    assert torch.equal(model.get_submodule(LAYER).global_scale, 1 / torch.arange(1.0, 65))
    with pytest.raises(ValueError, match=f"{LAYER} has a global scale for each row"):
        nvfp4.save_model(model, folder)


def test_a_quantised_dt_proj_is_expanded(tmp_path):
    model, name = quantised("Mamba", intermediate_size=128, time_step_rank=16), "backbone.layers.0.mixer.dt_proj"
    model.set_submodule(name, layer := NVFP4Linear.from_linear(model.get_submodule(name)))
    nvfp4.save_model(model, tmp_path)
    assert torch.equal(nvfp4.load_model(tmp_path).get_submodule(name).weight, layer.weight.dequantize())


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{LAYER}.weight_scale", torch.full((64, 5), torch.nan).to(E4M3), "holds a NaN"),
        (
            f"{LAYER}.weight_scale",
            torch.ones(128, 8).to(E4M3),
            r"has shape \(128, 8\), expected \(N, K/16\) = \(64, 5\)",
        ),
        (f"{LAYER}.weight_scale", torch.ones(64, 5), "has dtype torch.float32"),
        (f"{LAYER}.weight_scale", None, "is missing"),
        (f"{LAYER}.weight_packed", torch.zeros(64, 116, dtype=torch.uint8), r"has shape \(64, 116\)"),
        (f"{LAYER}.weight_global_scale", torch.zeros(1), "holds a NaN or an infinity, or a zero"),
        (f"{LAYER}.weight_global_scale", torch.ones(3), r"has shape \(3,\)"),
        (f"{LAYER}.pre_quant_scale", torch.ones(80), "has no place in LlamaForCausalLM"),
        ("model.embed_tokens.weight_packed", torch.zeros(96, 32, dtype=torch.uint8), "is quantised, and"),
        ("model.norm.weight", None, "is missing"),
        ("model.norm.weight", torch.ones(65), r"has shape \(65,\)"),
        ("lm_head.weight", torch.ones(96, 64).to(E4M3), "has dtype torch.float8_e4m3fn"),
    ],
)
def test_a_bad_tensor_is_named(folder, key, tensor, message):
    edit_tensors(folder, {key: tensor})
    with pytest.raises(ValueError, match=f"{key} {message}"):
        nvfp4.load_model(folder)


@pytest.mark.parametrize("divides", [True, False], ids=["compressed-tensors", "ModelOpt"])
def test_scales_that_cannot_be_right_are_named(tmp_path, divides):
    model = models.make(intermediate_size=16)
    model.set_submodule(LAYER, NVFP4Linear.from_weight(weight := sixes(64, 16, 448.0, 1.0, "cpu")))
    nvfp4.save_model(model, tmp_path)
    name = "weight_global_scale" if divides else "weight_scale_2"
    if not divides:
        scheme = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=scheme))
        parts = {"weight_packed": None, "weight_global_scale": None, "weight": weight.codes}
        edit_tensors(tmp_path, {f"{LAYER}.{part}": tensor for part, tensor in parts.items()})
    sound = {f"{LAYER}.{name}": torch.ones(1), f"{LAYER}.weight_scale": weight.scales}
    unholdable = [torch.tensor([x], dtype=torch.float64) for x in (0, 1e-50, 1e50, torch.inf, torch.nan)]
    for part, tensor, message in (
        *((name, value, "holds a NaN or an infinity, or a zero") for value in unholdable),
        (name, torch.arange(64.0), "holds a NaN or an infinity, or a zero"),
        (name, -torch.ones(1), "holds a negative scale"),
        (name, torch.tensor([1e-37 if divides else 1e37]), "makes the weights overflow"),
        (name, torch.ones(1, dtype=torch.int32), "has dtype torch.int32"),
        ("weight_scale", torch.linspace(-1, 99, 64)[:, None].to(E4M3), "holds a negative scale"),
        ("weight_scale", torch.zeros(64, 1).to(E4M3), "is all zeros"),
    ):
        edit_tensors(tmp_path, sound | {f"{LAYER}.{part}": tensor})
        with pytest.raises(ValueError, match=f"{LAYER}.{part} {message}"):
            nvfp4.load_model(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (None, "has no quantization_config"),
        ({"quant_method": "gptq"}, "the quant_method is 'gptq'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "algorithm 'NVFP4_AWQ' is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "algorithm 'NVFP4_SVD' is not supported"),
        ({"quant_method": "compressed-tensors", "config_groups": {"FP8": ["Linear"]}}, "the scheme FP8 is not NVFP4"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {}, "format": "pack-quantized"}}},
            "g has the format 'pack-quantized'",
        ),
        ({"quant_method": "compressed-tensors"}, "damaged quantisation scheme"),
    ],
)
def test_a_bad_scheme_is_named(folder, scheme, message):
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=scheme))
    with pytest.raises(ValueError, match=message):
        nvfp4.load_model(folder)


def test_bad_files_are_named(tmp_path):
    nvfp4.save_model(quantised(), tmp_path, **SHARDED)
    shard, index = sorted(tmp_path.glob("model-*"))[1], tmp_path / "model.safetensors.index.json"
    whole = shard.read_bytes()
    for size in (len(whole) - 1, 20, 0):
        shard.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"{shard.name} is truncated or damaged"):
            nvfp4.load_model(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard.name} is missing"):
        nvfp4.load_model(tmp_path)
    index.write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(ValueError, match="expected a file in the same folder"):
        nvfp4.load_model(tmp_path)
    index.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors files are read"):
        nvfp4.load_model(tmp_path)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        nvfp4.load_model(str(tmp_path / "absent"))
    with pytest.raises(NotADirectoryError, match="is a file"):
        nvfp4.load_model(tmp_path / "config.json")


def test_a_name_on_the_hub(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *a, **k: asked.append((*a, k["revision"])) or folder
    )
    assert nvfp4.load_model("owner/model", revision="v1").name_or_path == "owner/model"
    assert asked == [("owner/model", "v1")]


def test_a_save_replaces_the_old_shards_and_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    held, model = nvfp4.load_model(folder), quantised()
    before = logits(held)
    for options in (SHARDED, {}):
        nvfp4.save_model(model, folder, **options)
        assert torch.equal(logits(nvfp4.load_model(folder)), logits(model))
    names = {path.name for path in folder.parent.rglob("*")}
    assert names == {"model", "config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert torch.equal(logits(held), before)


@pytest.mark.parametrize(("owner", "name"), [(safetensors, "save_file"), (os, "replace")])
@pytest.mark.parametrize("target", ["model", "new"])
def test_a_save_that_is_interrupted_at_any_step_changes_nothing(folder, monkeypatch, owner, name, target):
    model, before, real = quantised(), snapshot(folder.parent), getattr(owner, name)
    for fatal in count():
        calls = count()

        def interrupted(*arguments, calls=calls, fatal=fatal, **keywords):
            if next(calls) == fatal:
                raise KeyboardInterrupt
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, interrupted)
        try:
            nvfp4.save_model(model, folder.parent / target, **SHARDED)
            break
        except KeyboardInterrupt:
            assert snapshot(folder.parent) == before
    assert fatal > 0
    assert torch.equal(logits(nvfp4.load_model(folder.parent / target)), logits(model))


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match="model must be a transformers model, got NVFP4Linear"):
        nvfp4.save_model(NVFP4Linear(16, 4), tmp_path)
    with pytest.raises(ValueError, match="call quantize_model first"):
        nvfp4.save_model(models.make(), tmp_path)
    model = quantised()
    model.get_submodule(LAYER).scales[3, 1] = 0x7F
    with pytest.raises(ValueError, match=f"{LAYER}.weight_scale holds a NaN"):
        nvfp4.save_model(model, tmp_path)
    model.set_submodule(LAYER, torch.nn.Sequential(model.get_submodule(LAYER)))
    with pytest.raises(ValueError, match=f"differs from its config at {LAYER}.0.weight"):
        nvfp4.save_model(model, tmp_path)
    assert not snapshot(tmp_path)
