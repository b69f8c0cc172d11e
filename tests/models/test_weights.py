"""Smaller weights, several devices, peft on the model itself, and Arc's layout."""

import json

import pytest
import torch

from ridgeline.bench.evo2_baselines import vortex_on
from ridgeline.models import Evo2
from ridgeline.models.evo2 import compression, config, passes
from ridgeline.models.evo2.fp8 import FP8Projection
from ridgeline.nn import NVFP4Linear
from tests import vortex_models
from tests.common import DATA
from tests.models import arc
from tests.models.test_model import assert_near

SEQUENCE = arc.dna(90)
kinds = pytest.mark.parametrize("kind", ["fp8", "nvfp4"])


def tokens_of(model):
    return torch.tensor([list(SEQUENCE.encode())], device=model.device)


@pytest.fixture
def small(file, real_device):
    def load_model(kind, dtype=torch.float32, **changes):
        return Evo2.from_pretrained(file, config=arc.keys(**changes), device=real_device, dtype=dtype, weights=kind)

    return load_model


def expanded(model, dense):
    """Give the dense model the weights that the other multiplies by."""
    for name, layer in dense.named_modules():
        if type(layer) is torch.nn.Linear:
            layer.weight.copy_(compression.dense(model.get_submodule(name), layer.weight.dtype))
    return dense


@kinds
def test_only_linear_layers_after_block_0_are_rounded(small, kind):
    model, dense = small(kind), small(None)
    state = model.state_dict()
    for name, tensor in dense.state_dict().items():
        layer = model.get_submodule(name.rpartition(".")[0])
        if name.endswith(".weight") and isinstance(layer, torch.nn.Linear) and not name.startswith("blocks.0."):
            error = (compression.dense(layer, torch.float32) - tensor).norm() / tensor.norm()
            assert type(layer) is compression.LAYERS[kind] and 0 < error < {"fp8": 0.035, "nvfp4": 0.1}[kind]
        else:
            assert state[name].equal(tensor), name


@kinds
def test_every_job_is_that_of_the_expanded_weights(small, monkeypatch, kind):
    monkeypatch.setattr(passes, "_GROUP_BYTES", 1)
    model = small(kind)
    dense = expanded(model, small(None))
    assert passes._can_attend_ahead(model.blocks[3])
    for chunk_size in (None, 20):
        assert_near(model.log_probs(SEQUENCE, chunk_size=chunk_size), dense.log_probs(SEQUENCE))
    found = model.generate([SEQUENCE, "AC"], 5, seed=0, alphabet="ACGT")
    assert_near(found.log_probs[0], dense.log_probs(SEQUENCE + found.sequences[0])[-5:])


@kinds
def test_a_stream_of_1e12_in_16_bits(real_device, kind):
    """The MLPs and the mixers get large inputs too."""
    models = [
        Evo2.random(
            config.vortex_keys(config.read("tiny")) | {"inner_mlp_size": 192},
            device=real_device,
            dtype=torch.bfloat16,
            weights=each,
        )
        for each in (kind, None)
    ]
    for model in models:
        model.blocks[1].post_norm.scale.fill_(1e6)
    model, dense = models[0], expanded(*models)
    found = model.generate([SEQUENCE], 20, seed=0, alphabet="ACGT")
    whole = SEQUENCE + found.sequences[0]
    assert model.embed([whole], "blocks.1", pool=None)["blocks.1"][0].abs().max() > 1e12
    expected = dense.log_probs(whole).cpu()
    assert (model.log_probs(whole).cpu() - expected).norm() < 0.1 * (expected - expected.mean()).norm()
    assert (found.log_probs[0] - expected[-20:]).abs().max() < 0.2 * expected.std()


@kinds
@pytest.mark.parametrize("needs_fp8", [False, True])
def test_saving_and_converting_a_folder(small, real_device, tmp_path, kind, needs_fp8):
    model = small(kind, use_fp8_input_projections=needs_fp8)
    assert isinstance(model.blocks[1].projections, FP8Projection) == needs_fp8
    model.save_pretrained(tmp_path / "small")
    small(None, use_fp8_input_projections=needs_fp8).save_pretrained(tmp_path / "dense")
    for name, weights in (("small", None), ("small", kind), ("dense", kind)):
        again = Evo2.from_pretrained(tmp_path / name, device=real_device, dtype=torch.float32, weights=weights)
        assert again.log_probs(SEQUENCE).equal(model.log_probs(SEQUENCE))
    versions = [
        json.loads((tmp_path / name / "config.json").read_text())["ridgeline_evo2_format"]
        for name in ("dense", "small")
    ]
    assert versions == [1, 2]
    with pytest.raises(ValueError, match="lose twice"):
        Evo2.from_pretrained(tmp_path / "small", weights="fp8" if kind == "nvfp4" else "nvfp4")


@pytest.mark.gpu
@kinds
def test_the_dense_model_never_has_to_fit(kind):
    keys = config.vortex_keys(config.read("1b")) | {"use_fp8_input_projections": False, "hcs_filter_groups": 64}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = Evo2.random(keys, weights=kind)
    assert torch.cuda.max_memory_allocated() - before < 1.6e9  # dense, it takes 2.2e9
    assert isinstance(model.blocks[1].mlp.l1, NVFP4Linear) == (kind == "nvfp4")


@pytest.mark.parametrize("first", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layers_on_several_devices(file, stored, first):
    model = Evo2.from_pretrained(file, config=arc.keys(), device=f"{first}, cpu", dtype=torch.float32)
    assert [block.device.type for block in model.blocks] == [first, first, "cpu", "cpu"]
    for chunk_size in (None, 20):
        assert_near(model.log_probs(SEQUENCE, chunk_size=chunk_size), arc.log_probs(stored, SEQUENCE))
        assert_near(
            model.embed([SEQUENCE], "norm", chunk_size=chunk_size)["norm"][0],
            arc.outputs(stored, SEQUENCE)["norm"].mean(0),
        )
    found = model.generate([SEQUENCE, "AC"], 4, seed=0, alphabet="ACGT")
    assert_near(found.log_probs[0], arc.log_probs(stored, SEQUENCE + found.sequences[0])[-4:])
    assert_near(model.score([SEQUENCE, "ACG"])[0], arc.log_probs(stored, SEQUENCE).mean())


@pytest.mark.parametrize("kind", [None, "fp8", "nvfp4"])
def test_peft_on_the_model(small, kind):
    peft = pytest.importorskip("peft")
    options = {
        "target_modules": ["Wqkv", "out_proj", "projections", "out_filter_dense", "l1", "l3"],
        "init_lora_weights": False,
    }
    model, dense, found = small(kind), expanded(small(kind), small(None)), []
    for module in dense.modules():  # so that peft's own layers run
        module.register_forward_hook(lambda *_: None)
    for each in (model, dense):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(each, peft.LoraConfig(**options))
        loss = tuned(tokens_of(each)).logsumexp(2).mean()
        found.append(torch.autograd.grad(loss, [weight for weight in tuned.parameters() if weight.requires_grad]))
    for own, theirs in zip(*found, strict=True):
        assert_near(own, theirs)
    assert_near(model.log_probs(SEQUENCE, chunk_size=20), dense.log_probs(SEQUENCE))
    new = model.generate([SEQUENCE], 5, seed=0, alphabet="ACGT")
    assert_near(new.log_probs[0], dense.log_probs(SEQUENCE + new.sequences[0])[-5:])


@pytest.mark.parametrize("needs_fp8", [False, True])
def test_export_gives_back_arc_s_tensors(file, stored, tmp_path, needs_fp8):
    model = Evo2.from_pretrained(file, config=arc.keys(use_fp8_input_projections=needs_fp8), device="cpu")
    model.export(path := tmp_path / "out.pt", base=file)
    with torch.serialization.safe_globals([type(stored["blocks.0.projections._extra_state"])]):
        written = torch.load(path)
    assert {name for name in stored if not name.endswith((".t", *["_extra_state"] * (not needs_fp8)))} == set(written)
    for name, tensor in written.items():
        if not (needs_fp8 and ".projections." in name):
            assert tensor.equal(stored[name].to(tensor.dtype)), name
    again = Evo2.from_pretrained(path, config=tmp_path / "out.yml", device="cpu")
    assert again.log_probs(SEQUENCE).equal(model.log_probs(SEQUENCE))


def test_vortex_gives_the_same_logits_from_an_export(vortex, tmp_path):
    model = Evo2.from_pretrained("toy", device="cpu")
    model.export(path := tmp_path / "toy.pt")
    settings = config.vortex_keys(model.config) | {"use_flash_attn": False}
    settings |= {f"use_{kind}_kernel": False for kind in ("hcs", "hcm", "hcl")}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with vortex_on(device):
        found = vortex_models.load(path, settings).float()(tokens_of(model).to(device))[0]
    torch.testing.assert_close(found.cpu(), model(tokens_of(model)), rtol=0, atol=0.05)


def test_refusals(file, tmp_path):
    fp8 = Evo2.from_pretrained(file, config=arc.keys(use_fp8_input_projections=True), device="cpu")
    torch.save(arc.checkpoint() | {"blocks.0.pre_norm.scale": torch.ones(arc.WIDTH)}, other := tmp_path / "other.pt")
    for call, words in (
        (lambda: fp8.export(tmp_path / "a.pt"), "needs base="),
        (lambda: fp8.export(tmp_path / "a.pt", base=other), "does not come from that file"),
        (lambda: fp8.export(tmp_path / "a.bin"), "end in .pt"),
        (lambda: Evo2.random("tiny", device="cpu", fp8="all").export(tmp_path / "a.pt"), "without fp8='all'"),
        (lambda: Evo2.random("tiny", weights="int4"), "expected 'fp8', 'nvfp4' or None"),
        (lambda: Evo2.random("tiny", weights="nvfp4", fp8="all"), "cannot go with"),
        (lambda: Evo2.random(arc.keys(inner_mlp_size=40), weights="nvfp4"), "multiples of 16"),
        (lambda: Evo2.random("tiny", device=[]), "one or more"),
        (lambda: Evo2.from_pretrained("toy", base=file), "whole model"),
    ):
        with pytest.raises(ValueError, match=words):
            call()
    assert [path.name for path in tmp_path.iterdir()] == ["other.pt"]


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "adapters"])
def test_the_frozen_folders_of_format_2(name):
    folder, base = DATA / "evo2-format-2", DATA / "evo2-format-1" if name == "adapters" else None
    expected = json.loads((folder / "log_probs.json").read_text())[name]
    assert_near(
        Evo2.from_pretrained(folder / name, device="cpu", base=base).log_probs("GAGTTTTATCGC"), torch.tensor(expected)
    )
