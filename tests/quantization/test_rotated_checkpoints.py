"""Checkpoints with rotations, against the model that compressed-tensors holds in memory."""

import copy
import io
import json
import re
from collections import Counter

import pytest
import torch

import ridgeline
from ridgeline import cli, nvfp4
from ridgeline.integrations.nvfp4.rotations import StoredRotation
from tests.quantization import models
from tests.quantization.models import logits, quantised_layers, transformers

pytestmark = pytest.mark.filterwarnings("ignore::ridgeline.nvfp4.CheckpointWarning")  # test_other_readers checks it

safetensors = pytest.importorskip("safetensors.torch")


def around(targets, side, **options):
    """A rotation at run time, which the weights undo."""
    rules = [
        {"targets": targets, "location": side},
        {"targets": targets, "location": f"weight_{side}", "inverse": True},
    ]
    return [rule | options for rule in rules]


def inverted(rules):
    return [rule | {"inverse": not rule.get("inverse")} for rule in rules]


ALL_INPUTS = around(["Linear"], "input", ignore=["lm_head"])
BOTH_SIDES = around(["Linear"], "input") + inverted(around(["re:.*proj$"], "output", ignore=[models.LAYER]))
ATTENTION = [{"targets": ["LlamaAttention"], "location": location} for location in ("q_attn", "k_cache")]
MERGED = [
    {"targets": ["re:.*v_proj"], "location": "weight_output"},
    {"targets": ["re:.*o_proj"], "location": "weight_input", "inverse": True},
]
GROUPS = {
    "plain": {"v": {"type": "hadamard", "head_dim": 16, "apply": ALL_INPUTS}},
    "merged": {"v": {"type": "hadamard", "head_dim": 16, "apply": MERGED}},
    "permuted": {"v": {"type": "hadamard", "head_dim": 16, "randomize": True, "apply": BOTH_SIDES}},
    "whole widths": {"v": {"type": "random-hadamard", "apply": BOTH_SIDES}},
    "any matrix": {"v": {"type": "random-matrix", "head_dim": 4, "apply": BOTH_SIDES}},
    "attention": {"v": {"type": "hadamard", "head_dim": 16, "apply": ATTENTION + around(["Embedding"], "output")}},
    # These neither commute nor cancel, so their order shows.
    "stacked": {
        name: {"type": kind, "head_dim": size, "apply": BOTH_SIDES[::2]}
        for name, kind, size in (("a", "hadamard", 8), ("b", "random-hadamard", 32), ("c", "hadamard", 16))
    },
}


def rotated_by_the_library(model, groups):
    transform = pytest.importorskip("compressed_tensors.transform")
    transform.apply_transform_config(model, transform.TransformConfig(config_groups=groups))
    return model


def written(folder, groups):
    """Return the library's model, with the weights that its checkpoint in `folder` stands for."""
    twins = []
    for _ in range(2):  # writing spoils one, and a copy would share its hooks
        torch.manual_seed(0)
        twins.append(rotated_by_the_library(models.make(intermediate_size=160, attention_bias=True), groups))
    for name, weight in models.write_with_compressed_tensors(twins[0], folder).items():
        twins[1].get_submodule(name).weight.data = weight
    return twins[1]


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), logits(expected), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", GROUPS)
def test_what_compressed_tensors_wrote_loads_and_saves_again(tmp_path, real_device, name):
    expected = written(tmp_path / "first", GROUPS[name])
    model = nvfp4.load_model(tmp_path / "first", device=real_device)
    assert len(quantised_layers(model)) == 14
    assert_same_logits(model, expected)
    nvfp4.save_model(model, tmp_path / "second")
    assert torch.equal(logits(nvfp4.load_model(tmp_path / "second", device=real_device)), logits(model))
    file = io.BytesIO()
    torch.save(model, file)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        ridgeline.accelerate(twin)
        assert_same_logits(twin, expected)


def test_hadamard_matrices_reach_the_kernel_and_survive_a_cast(tmp_path):
    written(tmp_path / "plain", GROUPS["plain"])
    assert {layer.rotation for layer in quantised_layers(nvfp4.load_model(tmp_path / "plain")).values()} == {16}
    written(tmp_path / "random", GROUPS["whole widths"])
    found = [m for m in nvfp4.load_model(tmp_path / "random").modules() if isinstance(m, StoredRotation)]
    assert sorted((m.size, m.block) for m in found) == [(64, 64), (160, 1)]
    matrix = torch.randn(64, 1).sign() * torch.randn(4, 4).kron(ridgeline.hadamard(torch.eye(16), 1))
    rotation, x = StoredRotation(found[0].scheme, matrix, None).half(), torch.randn(3, 128)
    assert rotation.block == 16
    assert torch.equal(rotation.matrix(), matrix)
    for inverse, factor in ((False, matrix), (True, matrix.T)):
        torch.testing.assert_close(rotation(x, inverse), (x.view(6, 64) @ factor / 8).view(3, 128))


def test_a_layer_s_own_matrix_does_not_replace_the_shared_one(tmp_path):
    rules = around(["re:.*down_proj"], "input") + around(["re:.*q_proj"], "input")
    expected = written(tmp_path, {"v": {"type": "random-hadamard", "head_dim": 16, "apply": rules}})
    name, path = "model.layers.0.self_attn.q_proj.v_input", tmp_path / "model.safetensors"
    shared, tensors = expected.get_parameter(f"{name}.weight").data, safetensors.load(path.read_bytes())
    expected.get_submodule(name).weight = torch.nn.Parameter(-shared)
    tensors |= {"model.layers.0.mlp.down_proj.v_input.weight": shared, f"{name}.weight": -shared}
    safetensors.save_file(tensors, path)
    for _ in range(2):
        model = nvfp4.load_model(tmp_path)
        assert_same_logits(model, expected)
        nvfp4.save_model(model, tmp_path)


def test_compressed_tensors_understands_what_is_saved(tmp_path):
    model, dense = models.make(), models.make()
    dense.load_state_dict(model.state_dict())
    nvfp4.quantize_model(model, rotation=32)
    nvfp4.save_model(model, tmp_path)
    assert {layer.rotation for layer in quantised_layers(nvfp4.load_model(tmp_path)).values()} == {16, 32}
    for name, layer in quantised_layers(model).items():
        dense.get_submodule(name).weight.data = layer.weight.dequantize()
    scheme = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    rotated_by_the_library(dense, scheme["transform_config"]["config_groups"])
    assert_same_logits(model, dense)
    stored = {k: v for k, v in safetensors.load_file(tmp_path / "model.safetensors").items() if "rotation" in k}
    assert len(stored) == 2
    assert all(torch.equal(dense.get_parameter(key), matrix) for key, matrix in stored.items())


FIRST = "model.layers.0.self_attn.q_proj.v_input"
DAMAGE = {
    "has the type 'givens'": lambda group, _: group.update(type="givens"),
    "at the location 'v_cache' is not supported": lambda group, _: group["apply"][0].update(location="v_cache"),
    "LlamaForCausalLM has none of them": lambda group, _: group["apply"][0].update(targets=["Conv1d"]),
    "'re:(' is no regular expression": lambda group, _: group["apply"][0].update(ignore=["re:("]),
    "has head_dim 7, expected a divisor of the width": lambda group, _: group.update(head_dim=7),
    "applies twice": lambda group, _: group["apply"].append(group["apply"][0]),
    "does not cancel between the queries and keys": lambda group, _: group["apply"].append(ATTENTION[0]),
    "damaged quantisation scheme": lambda group, _: group["apply"][0].pop("targets"),
    f"{FIRST}.perm has no place": lambda group, _: group.update(apply=[]),
    f"{FIRST}.perm is missing": lambda _, tensors: tensors.pop(f"{FIRST}.perm"),
    f"{FIRST}.perm is not a permutation": lambda _, tensors: tensors[f"{FIRST}.perm"].fill_(3),
    f"{FIRST}.weight holds a NaN": lambda _, tensors: tensors[f"{FIRST}.weight"][2].fill_(torch.nan),
    f"{FIRST}.weight has shape (16, 16)": lambda group, _: group.update(head_dim=8),
    f"{FIRST}.weight is missing": lambda group, tensors: (
        group.update(type="random-hadamard"),
        tensors.pop(f"{FIRST}.weight"),
    ),
}


def test_damaged_rotations_are_refused_by_name(tmp_path):
    written(tmp_path, GROUPS["permuted"])
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    text, data = config.read_text(), weights.read_bytes()
    for message, damage in DAMAGE.items():
        content, tensors = json.loads(text), {k: v.clone() for k, v in safetensors.load(data).items()}
        damage(content["quantization_config"]["transform_config"]["config_groups"]["v"], tensors)
        config.write_text(json.dumps(content))
        safetensors.save_file(tensors, weights)
        with pytest.raises(ValueError, match=re.escape(message)):
            nvfp4.load_model(tmp_path)


def test_a_rotation_that_a_mixer_would_bypass_is_refused(tmp_path):
    model = models.make("Mamba", time_step_rank=16)
    nvfp4.quantize_model(model, rotation=16)
    nvfp4.save_model(model, tmp_path)

    def widen(content):
        content["quantization_config"]["transform_config"]["config_groups"]["rotation16"]["apply"] = ALL_INPUTS

    models.edit_json(tmp_path / "config.json", widen)
    with pytest.raises(ValueError, match=r"would never run on backbone\.layers\.0\.mixer\.dt_proj"):
        nvfp4.load_model(tmp_path)


def test_a_rotated_smollm2_saves_reloads_and_generates(smol, prose, real_device, tmp_path, capsys):
    options = ["--rotation", "128", "--no-search", "--eval", str(prose), "--eval-tokens", "128"]
    assert cli.main(["quantize", str(smol), str(tmp_path), *options, "--device", str(real_device)]) == 0
    assert float(re.search(r"KL divergence from the original: (\S+)", capsys.readouterr().out)[1]) < 1
    model = nvfp4.load_model(tmp_path, device=real_device, dtype=None if real_device.type == "cuda" else torch.float32)
    assert Counter(layer.rotation for layer in quantised_layers(model).values()) == {64: 180, 128: 30}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(real_device)
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
