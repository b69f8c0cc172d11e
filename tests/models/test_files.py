"""Configurations, Arc's files and Ridgeline's own folders."""

import json
import math
from pathlib import Path

import pytest
import torch

from ridgeline.models import Evo2
from ridgeline.models.evo2 import config, weights
from tests import vortex_models
from tests.common import DATA
from tests.models import arc
from tests.models.test_model import assert_near

pytest.importorskip("safetensors")
hub = pytest.importorskip("huggingface_hub")
SEQUENCE = arc.dna(30)


@pytest.mark.parametrize(
    ("name", "count"),
    [("1b_base", 270), ("7b_base", 345), ("7b_262k", 345), ("7b", 345), ("20b", 261), ("40b_base", 537), ("40b", 537)],
)
def test_the_released_models_counts_of_tensors(name, count):
    assert len(weights.arc_shapes(config.RELEASED[f"evo2_{name}"])) + len(["unembed.weight"]) == count


def test_the_40b_s_cycle_restarts():
    attending = [i for i, kind in enumerate(config.RELEASED["evo2_40b"].layers) if kind == "attention"]
    assert attending == [3, 10, 17, 24, 31, 35, 42, 49]


def test_a_yaml_file_is_corrected_where_arc_s_are_wrong(tmp_path):
    changes = {"inner_mlp_size": 11008, "use_interpolated_rotary_pos_emb": False, "max_seqlen": 32768}
    keys = vortex_models.settings("7b") | changes | {"use_fp8_input_projections": True}
    (path := tmp_path / "7b.yml").write_text("".join(f"{key}: {value}\r\n" for key, value in keys.items()))
    assert config.read(path) == config.RELEASED["evo2_7b_base"]


def test_a_1b_without_fp8_is_honoured_with_a_warning():
    with pytest.warns(UserWarning, match="FP8 is off"):
        assert not config.read(vortex_models.settings("1b") | {"use_fp8_input_projections": False}).fp8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hyena_flip_x1x2": True}, "hyena_flip_x1x2 is True"),
        ({"attn_layer_idxs": [2, 3]}, "each of the 4 layers once"),
        (
            {"inner_mlp_size": 64},
            r"mlp.l1.weight in .*small.pt is \(48, 32\), where the configuration needs \(64, 32\)",
        ),
        ({"num_layers": 3, "attn_layer_idxs": []}, "holds blocks.3.* no place"),
        ({"num_layers": 5, "attn_layer_idxs": [3, 4]}, "lacks blocks.4"),
    ],
)
def test_a_configuration_that_does_not_fit(file, changes, message):
    with pytest.raises(ValueError, match=message):
        Evo2.from_pretrained(file, config=arc.keys(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm.scale": torch.full((arc.WIDTH,), math.nan)}, "norm.scale in .* holds a NaN"),
        ({"blocks.1.projections._extra_state": None}, "needs its FP8 scales, and blocks.1"),
        ({"code": Path("anything")}, "cannot be loaded safely"),
    ],
)
def test_damaged_content(stored, tmp_path, changes, message):
    torch.save(stored | changes, tmp_path / "bad.pt")
    with pytest.raises(ValueError, match=message):
        Evo2.from_pretrained(tmp_path / "bad.pt", config=arc.keys(use_fp8_input_projections=True))


def test_other_sources_and_arguments_that_are_refused(file, tmp_path):
    (tmp_path / "cut.pt").write_bytes(file.read_bytes()[:-100])
    for source, options, error, message in (
        (tmp_path / "cut.pt", {"config": "tiny"}, ValueError, "truncated"),
        (file, {}, ValueError, "pass config="),
        (tmp_path, {}, ValueError, "name the .pt itself"),
        ("evo2_8b", {}, FileNotFoundError, "one of evo2_1b_base"),
        ("models/evo2_7b.pt", {}, FileNotFoundError, "no file or folder"),
        (file, {"fp8": "never"}, ValueError, "fp8 is 'never'"),
        (file, {"weights": "int4"}, ValueError, "weights is 'int4'"),
        (DATA / "evo2-format-1", {"config": "tiny"}, ValueError, "has its own"),
    ):
        with pytest.raises(error, match=message):
            Evo2.from_pretrained(source, **options)


def test_two_parts_from_the_hub_and_from_a_folder(file, stored, tmp_path, monkeypatch):
    content, asked = file.read_bytes(), []
    (folder := tmp_path / "hub").mkdir()
    (folder / "evo2_40b.pt.part0").write_bytes(content[:5000])
    (folder / "evo2_40b.pt.part1").write_bytes(content[5000:-100])
    with pytest.raises(ValueError, match="truncated"):
        Evo2.from_pretrained(folder / "evo2_40b.pt")
    assert len(list(folder.iterdir())) == 2

    (folder / "evo2_40b.pt.part1").write_bytes(content[5000:])
    monkeypatch.setitem(config.RELEASED, "evo2_40b", config.read(arc.keys()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder))
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, name: asked.append(repository) or folder / name)
    for source in ("evo2_40b", "arcinstitute/evo2_40b", folder / "evo2_40b.pt.part0"):
        assert_near(Evo2.from_pretrained(source, device="cpu").log_probs(SEQUENCE), arc.log_probs(stored, SEQUENCE))
    assert asked == ["arcinstitute/evo2_40b"] * 2  # the second load finds them joined


@pytest.mark.parametrize("has_fp8", [False, True])
def test_a_round_trip_changes_no_bit(load, real_device, tmp_path, has_fp8):
    model = load(torch.bfloat16, use_fp8_input_projections=has_fp8)
    Evo2.random("tiny", device="cpu").save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    again = Evo2.from_pretrained(tmp_path, device=real_device, dtype=torch.bfloat16)
    assert again.config == model.config
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(again.log_probs(SEQUENCE), model.log_probs(SEQUENCE))


def test_saving_loses_no_other_model_and_writes_nothing_that_would_not_load(tmp_path):
    model = Evo2.random(arc.keys(), device="cpu")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(FileExistsError, match="another kind of model"):
        model.save_pretrained(tmp_path)
    model.blocks[0].mlp.l1 = torch.nn.Sequential(model.blocks[0].mlp.l1)
    with pytest.raises(ValueError, match=r"the model lacks blocks\.0\.mlp\.l1\.weight"):
        model.save_pretrained(tmp_path / "new")


def test_the_frozen_sample_of_format_1():
    expected = json.loads((DATA / "evo2-format-1" / "log_probs.json").read_text())
    model = Evo2.from_pretrained(DATA / "evo2-format-1", device="cpu")
    assert_near(model.log_probs(expected["sequence"]), torch.tensor(expected["log_probs"]))


def test_random_weights_follow_their_seed_and_stay_in_range():
    first, again, other = (Evo2.random("tiny", seed=seed, device="cpu").log_probs(arc.dna(600)) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert -9 < first.mean() < -4
