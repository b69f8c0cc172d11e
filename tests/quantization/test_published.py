"""Checkpoints as ModelOpt and llm-compressor write them: experts, FP8 beside NVFP4, and each spelling of the scheme."""

import json
import shutil

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from ridgeline.nn import NVFP4Experts
from ridgeline.nn.fp8 import FP8Linear
from ridgeline.runtime.e4m3 import E4M3
from tests.common import DATA
from tests.quantization import models, writers
from tests.quantization.models import edit_json, edit_tensors, safetensors

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = DATA / "other-writers"
MODELOPT, COMPRESSOR = "modelopt-0.49.0-qwen3-moe-mixed", "llm-compressor-0.15.0-qwen3-moe-mixed"
MISWRITTEN = "modelopt-0.35.1-llama4"
Q_PROJ, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"


def assert_exact(folder, device="cpu"):
    model = nvfp4.load_model(folder, device=device)
    expected = safetensors.load_file(folder / "expected.safetensors")["logits"]
    torch.testing.assert_close(model(writers.TOKENS.to(device)).logits.cpu(), expected, rtol=1e-4, atol=1e-4)
    return model


def copy_of(name, tmp_path):
    return shutil.copytree(SAMPLES / name, tmp_path / "copy")


def stored(folder):
    return {key: tensor.clone() for key, tensor in safetensors.load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize("name", sorted({path.name for path in SAMPLES.iterdir()} - {MISWRITTEN}))
def test_a_release_s_checkpoint_loads_exactly_generates_and_saves(real_device, tmp_path, name):
    model = assert_exact(SAMPLES / name, real_device)
    kinds = set(map(type, model.modules()))
    assert NVFP4Experts in kinds and (FP8Linear in kinds) == name.endswith("mixed")
    assert all(layer.codes.element_size() == 1 for layer in model.modules() if isinstance(layer, FP8Linear))
    shutil.copy(SAMPLES / name / "expected.safetensors", tmp_path)
    model.save_pretrained(tmp_path)
    dense = assert_exact(tmp_path, real_device)
    nvfp4.dequantize_model(dense)

    ridgeline.accelerate(model)
    prompt, options = writers.TOKENS[1:].to(real_device), {"max_new_tokens": 8, "eos_token_id": None}
    assert torch.equal(model.generate(prompt, **options), dense.generate(prompt, **options))
    tokens = model.bfloat16().generate(prompt, **options)
    assert ridgeline.generation_fallback(model) is None
    logits = dense(tokens[:, :-1]).logits[0, -8:]
    assert (logits.amax(1) - logits.gather(1, tokens[:, -8:].T)[:, 0]).max() < 0.2 * logits.std()


@pytest.mark.parametrize("kind", ["Llama4Text", "Mixtral"])
def test_the_installed_modelopt(tmp_path, kind):
    pytest.importorskip("modelopt.torch.quantization")
    writers.write(writers.modelopt, kind, False, tmp_path)
    assert any(isinstance(module, NVFP4Experts) for module in assert_exact(tmp_path).modules())


def test_scales_along_the_wrong_axis_are_refused():
    """That release found Llama 4's block scales before it transposed the experts, so the right ones are lost."""
    with pytest.raises(ValueError, match=r"gate_proj.weight_scale has shape \(3, 32\), expected \(N, K/16\)"):
        nvfp4.load_model(SAMPLES / MISWRITTEN)


def moved_layers(folder):
    settings = json.loads((folder / "hf_quant_config.json").read_text())
    (folder / "quant_cfg.json").write_text(json.dumps(settings["quantization"]))
    edit_json(folder / "hf_quant_config.json", lambda own: own["quantization"].pop("quantized_layers"))


def scheme(change):
    return lambda folder: edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))


def config(change):
    return lambda folder: edit_json(folder / "config.json", change)


def alone(folder):
    (folder / "hf_quant_config.json").unlink()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (MODELOPT, [alone]),
        (MODELOPT, [alone, scheme(lambda own: own.pop("quant_method"))]),
        (
            MODELOPT,
            [alone, scheme(lambda own: own.update(quant_method="modelopt_mixed", quant_algo="mixed_precision"))],
        ),
        (MODELOPT, [scheme(lambda own: own.pop("quantized_layers"))]),
        (MODELOPT, [config(lambda own: own.pop("quantization_config")), moved_layers]),
        (MODELOPT, [config(lambda own: own.update(quantization_config={"quant_method": "fp8"}))]),
        (MODELOPT, [scheme(lambda own: own.update(ignore=["*"], kv_cache_scheme="NVFP4"))]),
        (COMPRESSOR, [config(lambda own: own.update(compression_config=own.pop("quantization_config")))]),
        (COMPRESSOR, [scheme(lambda own: [group.pop("format") for group in own["config_groups"].values()])]),
        (COMPRESSOR, [scheme(lambda own: own.update(config_groups={"NVFP4": ["Linear"], "FP8_DYNAMIC": []}))]),
    ],
)
def test_each_spelling_of_the_scheme(tmp_path, name, changes):
    folder = copy_of(name, tmp_path)
    for change in changes:
        change(folder)
    assert_exact(folder)


def test_a_scheme_within_the_text_model_s_config(tmp_path):
    model = models.vision("Gemma3")
    nvfp4.quantize_model(model, search=False)
    nvfp4.save_model(model, tmp_path)
    edit_json(
        tmp_path / "config.json",
        lambda own: own["text_config"].update(quantization_config=own.pop("quantization_config")),
    )
    loaded = nvfp4.load_model(tmp_path)
    assert torch.equal(models.logits(loaded), models.logits(model))
    assert not hasattr(loaded.config.text_config, "quantization_config")


def test_scales_of_activations_and_the_cache_are_ignored_whether_there_or_not(tmp_path):
    folder, attention = copy_of(MODELOPT, tmp_path), "model.layers.0.self_attn"
    extra = ["k_proj.k_bias", "v_proj.v_bias", "attn.k_scale", "attn.prob_scale", "k_zero_point", "o_proj.output_scale"]
    absent = [key for key in stored(folder) if key.startswith(f"{EXPERTS}.3.") and key.endswith("input_scale")]
    assert len(absent) == 3
    edit_tensors(folder, dict.fromkeys(absent) | {f"{attention}.{key}": torch.ones(1) for key in extra})
    assert_exact(folder)


@pytest.mark.parametrize(("key", "block"), [("weight_scale", (8, 12)), ("weight_scale_inv", (16, 16))])
def test_fp8_scales_for_blocks(real_device, tmp_path, key, block):
    folder = copy_of(COMPRESSOR, tmp_path)
    scales = torch.rand(-(-32 // block[0]), -(-32 // block[1])) / 300
    edit_tensors(folder, {f"{Q_PROJ}.weight_scale": None} | {f"{Q_PROJ}.{key}": scales})
    with pytest.raises(ValueError, match=r"q_proj.weight_scale\w* has shape"):
        nvfp4.load_model(folder)
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": block}
    scheme(lambda own: own["config_groups"].update(blocks={"targets": [Q_PROJ], "weights": weights}))(folder)
    expected = stored(folder)[f"{Q_PROJ}.weight"].float() * scales.kron(torch.ones(block))[:32, :32]
    nvfp4.save_model(nvfp4.load_model(folder, device=real_device), tmp_path / "again")
    layer = nvfp4.load_model(tmp_path / "again", device=real_device).get_submodule(Q_PROJ)
    torch.testing.assert_close(layer(torch.eye(32, device=real_device)).T.cpu(), expected)
    assert layer.half().scales.dtype == torch.float32


def test_transformers_opens_what_we_write_of_a_mixed_model(tmp_path):
    pytest.importorskip("compressed_tensors"), pytest.importorskip("modelopt.torch.quantization")
    writers.write(writers.modelopt, "Llama", True, tmp_path / "theirs")
    model = assert_exact(tmp_path / "theirs").bfloat16()
    nvfp4.save_model(model, tmp_path / "ours")
    other, info = type(model).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(info.values())
    found, expected = (each(writers.TOKENS).logits for each in (other, model))
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_experts_that_are_not_all_nvfp4_are_expanded_with_a_warning(tmp_path):
    folder, name = copy_of(COMPRESSOR, tmp_path), f"{EXPERTS}.10.up_proj"
    dense = assert_exact(folder).get_submodule(EXPERTS).matrix("up").dequantize()[10].clone()
    edit_tensors(
        folder,
        {f"{name}.weight_{part}": None for part in ("packed", "scale", "global_scale")} | {f"{name}.weight": dense},
    )
    with pytest.warns(UserWarning, match="experts is expanded to dense weights: they are not all NVFP4"):
        assert not isinstance(assert_exact(folder).get_submodule(EXPERTS), NVFP4Experts)


def test_dense_experts_stored_one_by_one(tmp_path):
    folder = copy_of(COMPRESSOR, tmp_path)
    module, changes = (
        assert_exact(folder).get_submodule(EXPERTS),
        {key: None for key in stored(folder) if EXPERTS in key},
    )
    for layer in module.layers:
        changes |= {
            f"{EXPERTS}.{i}.{layer}_proj.weight": w.clone() for i, w in enumerate(module.matrix(layer).dequantize())
        }
    edit_tensors(folder, changes)
    assert_exact(folder)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{EXPERTS}.11.down_proj.weight_packed", None, "experts.11.down_proj.weight_packed is missing"),
        (f"{EXPERTS}.12.up_proj.weight_packed", torch.ones(16, 16).byte(), "has no linear layer"),
        (f"{EXPERTS}.2.gate_proj.weight_global_scale", torch.zeros(1), "experts.2.gate_proj.weight_global_scale holds"),
        (f"{EXPERTS}.0.gate_proj.pre_quant_scale", torch.ones(32), "pre_quant_scale has no place"),
        (f"{Q_PROJ}.weight_scale", None, "q_proj.weight has dtype torch.float8_e4m3fn"),
        (f"{Q_PROJ}.weight_scale", -torch.ones(32, 1), "a negative scale"),
        (f"{Q_PROJ}.weight_scale", torch.ones(1, 32), r"has shape \(1, 32\)"),
        (f"{Q_PROJ}.weight", torch.full((32, 32), torch.nan).to(E4M3), "q_proj.weight holds a NaN"),
        (f"{Q_PROJ}.weight", torch.ones(32, 32), "q_proj.weight_packed is missing|has no place"),
    ],
)
def test_damage_is_named(tmp_path, key, tensor, message):
    edit_tensors(folder := copy_of(COMPRESSOR, tmp_path), {key: tensor})
    with pytest.raises(ValueError, match=message):
        nvfp4.load_model(folder)


def test_another_algorithm_among_the_layers_is_named(tmp_path):
    folder = copy_of(MODELOPT, tmp_path)
    scheme(lambda own: own["quantized_layers"][Q_PROJ].update(quant_algo="W4A8_AWQ"))(folder)
    with pytest.raises(ValueError, match="the ModelOpt algorithm 'W4A8_AWQ' is not supported"):
        nvfp4.load_model(folder)


def test_our_own_frozen_sample_of_experts_and_fp8():
    folder = DATA / "nvfp4-checkpoint-2"
    model, expected = assert_exact(folder), torch.load(folder / "state_dict.pt")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
