"""What each release stored opens, whole, and gives the values that it gave then. `samples.py` wrote the files."""

import json

import pytest
import torch

import ridgeline
from ridgeline import cli, nvfp4
from tests.common import DATA
from tests.released import samples
from tests.released.samples import MODULES, TOKENS, output

RELEASES = sorted((DATA / "releases").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def unpickle(path):
    return torch.load(path, weights_only=False)


def assert_same(found, stored):
    """Another CPU or device adds in another order."""
    torch.testing.assert_close(found.cpu(), stored, rtol=0, atol=1e-4 * float(stored.abs().max()))


def test_pickled_modules(release, real_device):
    stored = unpickle(release / "modules.pt")
    assert stored.keys() == MODULES.keys()
    for module, x, y in stored.values():
        assert_same(output(module.to(real_device), x.to(real_device)), y)
        assert repr(module).startswith(type(module).__name__)
        module.reset_parameters()


def test_state_dicts(release):
    for name, (state, x, y) in torch.load(release / "state_dicts.pt").items():
        module = MODULES[name][0]()
        assert list(module.state_dict()) == list(state)
        module.load_state_dict(state)
        assert_same(output(module, x), y)


def test_an_nvfp4_tensor_opens_with_weights_only(release, tmp_path):
    weight, values = torch.load(release / "nvfp4_tensor.pt", weights_only=True)
    assert type(weight) is nvfp4.NVFP4Tensor and torch.equal(weight.dequantize(), values)
    torch.save(weight, tmp_path / "again.pt")
    assert b"ridgeline.nvfp4.tensor\nNVFP4Tensor" in (tmp_path / "again.pt").read_bytes()


def test_pickled_functions_and_classes(release):
    stored = unpickle(release / "public_objects.pt")
    assert len(stored) > 40 and stored.items() <= samples.public_objects().items()


def test_the_operators_of_exported_programs(release):
    assert set((release / "operators.txt").read_text().splitlines()) <= set(samples.operator_schemas())


def add_what_transformers_has_added(model):
    """Its classes gain attributes between its versions, which its own pickles then lack. Ridgeline's get no help."""
    model.config = type(model.config).from_dict(model.config.to_dict())
    for name, fresh in type(model)(model.config).named_modules():
        if type(fresh).__module__.startswith("transformers."):
            attributes = vars(model.get_submodule(name))
            attributes |= vars(fresh) | attributes


def test_pickled_models(release, real_device):
    pytest.importorskip("transformers")
    for name, (model, logits) in unpickle(release / "models.pt").items():
        add_what_transformers_has_added(model)
        assert_same(output(model.to(real_device), TOKENS.to(real_device)), logits)
        assert bool(ridgeline.restore(model).restored) == ("rotations" not in name)
        assert_same(output(model.cpu(), TOKENS), logits)


def test_a_pickled_layer_of_vortex(release, vortex):
    cascade, z, y = unpickle(release / "vortex_cascade.pt")
    assert_same(output(cascade, z)[0], y)
    assert ridgeline.restore(cascade).restored


@pytest.mark.filterwarnings("ignore::ridgeline.nvfp4.CheckpointWarning")
def test_checkpoints(release, real_device, tmp_path):
    pytest.importorskip("transformers")
    stored = torch.load(release / "checkpoint_logits.pt")
    assert len(stored) == 3
    for name, logits in stored.items():
        model = nvfp4.load_model(release / name, device=real_device)
        assert_same(output(model, TOKENS.to(real_device)), logits)
        nvfp4.save_model(model, tmp_path / name)
        assert_same(output(nvfp4.load_model(tmp_path / name), TOKENS), logits)


def test_a_benchmark_file(release, capsys):
    assert cli.main(["show", str(release / "benchmark.json"), "--markdown"]) == 0
    page = capsys.readouterr().out
    for case in json.loads((release / "benchmark.json").read_text())["cases"]:
        ratio = f"{case['time_us'] / case['floor_us']:.2f}"
        assert any(line.startswith(f"| {case['name']} |") and ratio in line for line in page.splitlines())
