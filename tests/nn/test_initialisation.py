"""The start of a large run: build on the meta device, shard, allocate, and reset every module."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import softplus
from torch.testing._internal.distributed.fake_pg import FakeStore

from ridgeline import nn, nvfp4

pytestmark = pytest.mark.filterwarnings("ignore:DTensor random operators")


@pytest.fixture(params=[None, 0, 2], ids=["whole", "first shard", "short last shard"])
def shard(request):
    """Return what shards a module as one of three ranks would. The group is fake, and nothing is sent."""
    if request.param is None:
        yield lambda module: module
        return
    torch.distributed.init_process_group("fake", rank=request.param, world_size=3, store=FakeStore())
    yield lambda module: fully_shard(module, mesh=init_device_mesh("cpu", (3,)))
    torch.distributed.destroy_process_group()


@pytest.fixture(params=[list, reversed], ids=["parents first", "children first"])
def start(request, shard):
    def started(make):
        with torch.device("meta"):
            module = make()
        shard(module)
        module.to_empty(device="cpu")
        local = {name: getattr(tensor, "_local_tensor", tensor) for name, tensor in module.state_dict().items()}
        for tensor in local.values():
            tensor.fill_(77)
        for part in request.param(list(module.modules())):
            part.reset_parameters()
        assert all(tensor.numel() and not (tensor == 77).any() for tensor in local.values())
        return local

    return started


def test_mamba(start):
    found = start(lambda: nn.MambaMixer(100, d_state=5, dt_min=0.01, dt_max=0.2, bias=True))
    torch.testing.assert_close(found["A_log"].exp(), torch.arange(1.0, 6).expand_as(found["A_log"]))
    assert (found["D"] == 1).all()
    steps = softplus(found["dt_proj.bias"])
    assert 0.00999 < steps.min() < 0.015 and 0.13 < steps.max() < 0.2001


@pytest.mark.parametrize("size", [{"taps": 16}, {"modes": 16}], ids=str)
def test_hyena(start, size):
    found = start(lambda: nn.HyenaMixer(200, short_bias=True, **size))
    assert (found["skip"] == 1).all() and not found["short_bias"].any()
    assert found["short_weight"].std().item() == pytest.approx(3**-0.5, rel=0.15)
    if "taps" in size:
        assert found["taps"].std().item() == pytest.approx(0.25, rel=0.15)
    else:
        assert -1 <= found["log_poles"].min() < -0.5 and -2e-4 < found["log_poles"].max() <= -0.99e-4
        variance = found["residues"].square() / -torch.expm1(2 * found["log_poles"])
        assert variance.sum(1).mean().item() == pytest.approx(1, rel=0.15)


def test_gated_mlp(start):
    found = start(lambda: nn.GatedMLP(16, 64, bias=True))
    for name, inputs in (("gate_proj", 16), ("up_proj", 16), ("down_proj", 64)):
        assert 0.9 < found[f"{name}.weight"].abs().max() * inputs**0.5 <= 1


def test_hadamard(start):
    options = {"random_signs": True, "seed": 3}
    assert torch.equal(start(lambda: nn.Hadamard(64, **options))["signs"], nn.Hadamard(64, **options).signs)


def test_nvfp4_linear(start):
    found = start(lambda: nn.NVFP4Linear(32, 8, rotation=16))
    assert not any(found[name].any() for name in ("codes", "scales", "bias"))
    assert (found["global_scale"], found["rotation_size"]) == (1, 16)


def test_weights_that_were_quantised_or_loaded_are_not_reset():
    converted, loaded = torch.nn.Linear(32, 8), nn.NVFP4Linear(32, 8, device="meta").to_empty(device="cpu")
    made, x = nn.NVFP4Linear.from_linear(converted), torch.randn(32)
    nvfp4.quantize_model(converted)
    loaded.load_state_dict(made.state_dict())
    for layer in (converted, loaded, made):
        before = layer(x)
        layer.reset_parameters()
        assert before.any() and torch.equal(layer(x), before)
