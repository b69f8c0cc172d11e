"""fp8="all", against the dense model with its operands rounded."""

import pytest
import torch

from ridgeline.models import Evo2
from ridgeline.models.evo2 import compression, fp8, passes
from ridgeline.nn.fp8 import gemm
from ridgeline.ops.norm import reference
from ridgeline.runtime import device as devices
from tests.common import GPUS, skip_without_fp8
from tests.models import arc
from tests.models.test_model import tokens


@pytest.fixture
def load_all(file, real_device):
    def load_model(dtype=torch.float32, **changes):
        skip_without_fp8(real_device)
        return Evo2.from_pretrained(file, config=arc.keys(**changes), device=real_device, dtype=dtype, fp8="all")

    return load_model


@pytest.mark.parametrize("rows", [1, 37, 300])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_layer(real_device, rows, has_bias):
    skip_without_fp8(real_device)
    dense, x = torch.nn.Linear(272, 48, has_bias).bfloat16(), torch.randn(1, rows, 272)
    x = (x * torch.logspace(-2, 6, rows)[:, None]).bfloat16()
    dense.weight.data *= torch.logspace(0, 2, 48)[:, None]
    product = reference.to_fp8(x) @ reference.to_fp8(dense.weight.detach()).T
    expected = product + dense.bias.detach() if has_bias else product
    dense.to(real_device)
    found = gemm(x.to(real_device), **compression.compress(dense.weight.detach(), "fp8"), bias=dense.bias).cpu()
    assert found.dtype == torch.bfloat16 and ((found - expected).norm(dim=-1) < 0.006 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("trained_with_fp8", [False, True])
def test_the_model_rounds_each_linear_layer_after_block_0(load, load_all, real_device, trained_with_fp8):
    def rounded(layer, inputs, _):
        y = reference.to_fp8(inputs[0]) @ reference.to_fp8(layer.weight).T
        return (y if layer.bias is None else y + layer.bias).bfloat16().float()

    model, given = load(use_fp8_input_projections=trained_with_fp8), tokens(arc.dna(100), real_device)
    dense = model(given)
    for layer in model.blocks[1:].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(rounded)
    expected, found = model(given), load_all(use_fp8_input_projections=trained_with_fp8)(given)
    # Any difference in the sums moves some values to the next code, and the GPU's accumulator is lossy.
    assert (found - expected).norm() < (0.9 if real_device.type == "cuda" else 0.2) * (dense - expected).norm()
    assert (found - dense).norm() < 0.15 * dense.norm()


def test_hooks_see_plain_tensors_and_change_nothing(load_all, real_device):
    model, given, seen = load_all(torch.bfloat16), tokens(arc.dna(50), real_device), []
    fused = model(given)
    for name in ("1.pre_norm", "1.projections", "2.mlp", "2.mlp.l3", "3.inner_mha_cls", "3.post_norm"):
        with model.blocks.get_submodule(name).register_forward_hook(lambda _, inputs, y: seen.extend([inputs[0], y])):
            assert torch.equal(model(given), fused)
    assert [each.dtype for each in seen] == [torch.bfloat16] * 12


def test_batches_and_chunks_matter_less_than_the_rounding(load, load_all, monkeypatch):
    monkeypatch.setattr(passes, "_GROUP_BYTES", 1)
    model, sequence = load_all(), arc.dna(150)
    assert passes._can_attend_ahead(model.blocks[3])
    whole, dense = model.log_probs(sequence), load().log_probs(sequence)
    assert (model.log_probs(sequence, chunk_size=40) - whole).norm() < 0.5 * (dense - whole).norm()
    assert model.score(["N" * 9, sequence])[1].item() == pytest.approx(whole.mean().item(), abs=0.01)


def test_what_is_refused(load_all, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="save the model without it"):
        load_all().save_pretrained(tmp_path / "model")
    with pytest.raises(RuntimeError, match="no gradients"):
        (model := load_all().requires_grad_())(tokens("ACGT", model.device))
    with pytest.raises(TypeError, match="float64"):
        load_all(torch.float64)
    with pytest.raises(ValueError, match="multiples of 16"):
        Evo2.random(arc.keys(inner_mlp_size=40), device="cpu", fp8="all")
    monkeypatch.setattr(devices, "gpu", lambda _: GPUS[0])
    with pytest.raises(ValueError, match="needs an NVIDIA GPU with FP8"):
        fp8.require_hardware(torch.device("cuda"), torch.bfloat16)
