"""Quantisation with a Hadamard rotation, and layers that rotate their input."""

import copy
from itertools import product

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from ridgeline.nn import GatedMLP, NVFP4Linear
from ridgeline.ops.hadamard import reference as hadamard_reference
from ridgeline.ops.nvfp4 import reference
from tests.common import DTYPES, assert_accurate
from tests.ops.hadamard.common import random_signs

F32, F16, BF16 = DTYPES


def values_of(packed):
    return reference.dequantize(packed.codes, packed.scales, packed.global_scale)


def assert_rounds_the_rotation(w, rotation, signs=None, **options):
    """Only a value or a scale within a rounding error of a tie may differ from the reference's."""
    packed = nvfp4.quantize(w, rotation=rotation, signs=signs, **options)
    exact = hadamard_reference.hadamard(w, block_size=rotation, signs=signs)
    if "global_scale" not in options:
        assert float(packed.global_scale) == pytest.approx(float(exact.abs().max()) / 2688, rel=1e-6)
    found, expected = values_of(packed), reference.quantize(exact, packed.global_scale)
    assert (found != expected).double().mean() < 2e-3
    assert float((found - exact).norm()) == pytest.approx(float((expected - exact).norm()), rel=1e-3)


@pytest.mark.parametrize(
    ("rotation", "dtype", "signed"),
    [(16, BF16, True), (32, F16, False), (64, BF16, False), (128, F16, True), (128, F32, False)],
)
def test_fused_rotations(device, rotation, dtype, signed):
    w = torch.randn(3, 43, 3 * rotation).to(device, dtype)
    assert_rounds_the_rotation(w, rotation, random_signs(rotation, device) if signed else None)


@pytest.mark.gpu
@pytest.mark.parametrize(("rotation", "dtype"), list(product((16, 32, 64, 128), DTYPES)))
def test_every_fused_kernel(nan_filled, guard_bands, rotation, dtype):
    w = torch.randn(8191, 5 * rotation, device="cuda", dtype=dtype)
    assert_rounds_the_rotation(w, rotation)
    per_row = w.abs().amax(1).float() / 1000
    assert_rounds_the_rotation(w, rotation, random_signs(rotation, "cuda", dtype), global_scale=per_row)
    searched, rotated = (
        nvfp4.quantize(w, rotation=rotation, search=True),
        ridgeline.hadamard(w.float(), block_size=rotation),
    )
    expected = nvfp4.quantize(rotated, search=True, global_scale=searched.global_scale)
    assert (searched.codes != expected.codes).double().mean() < 2e-3


@pytest.mark.parametrize(("rotation", "signs"), [(4, 0), (48, 48), (256, 0), (16, 768)])
def test_rotations_that_take_a_pass_of_their_own(real_device, rotation, signs):
    w = torch.randn(768, 40).to(real_device, BF16).T
    with torch.autocast(real_device.type, F16):  # which must not round the rotated values
        assert_rounds_the_rotation(w, rotation, random_signs(signs, real_device) if signs else None)


def test_zeros_huge_values_and_a_nan(device):
    w = torch.zeros(9, 128, dtype=BF16, device=device)
    assert not nvfp4.quantize(w, rotation=64).dequantize().any()
    assert nvfp4.quantize(w[:0], rotation=64).shape == (0, 128)
    w[2] = 2.0**124  # whose sum float32 cannot hold
    assert nvfp4.quantize(w, rotation=64).dequantize()[2].tolist() == pytest.approx(([2.0**127] + [0] * 63) * 2)
    w[4, 70], w[6, 0] = torch.nan, torch.inf
    assert nvfp4.quantize(w, rotation=64).dequantize().isnan().all()
    is_lost = nvfp4.quantize(w, rotation=64, global_scale=1).dequantize().isnan().view(18, 64)
    assert is_lost.sum(1).tolist() == [64 * (block in (9, 12)) for block in range(18)]


def test_a_rotated_layer_and_its_gradients(real_device):
    dense = torch.nn.Linear(160, 24, device=real_device)
    layer, x = NVFP4Linear.from_linear(dense, rotation=20), torch.randn(5, 160, device=real_device, requires_grad=True)
    w = hadamard_reference.hadamard(values_of(layer.weight), block_size=20, inverse=True)
    assert (w - dense.weight).norm() < 0.12 * w.norm()
    y, dy = layer(x), torch.randn(5, 24, device=real_device)
    assert_accurate(y, x.double() @ w.T + dense.bias)
    assert_accurate(torch.autograd.grad(y, x, dy)[0], dy.double() @ w)
    assert repr(layer).endswith("bias=True, rotation=20)")


def test_the_state_dict_carries_the_rotation():
    layer, x = NVFP4Linear.from_linear(torch.nn.Linear(64, 8), rotation=32), torch.randn(3, 64)
    assert list(layer.state_dict()) == ["bias", "codes", "scales", "global_scale", "rotation_size"]
    for other in (NVFP4Linear(64, 8), NVFP4Linear(64, 8, rotation=16), copy.deepcopy(layer).type(torch.float32)):
        other.load_state_dict(layer.state_dict())
        assert torch.equal(other(x), layer(x))
    with pytest.raises(RuntimeError, match=r"Missing key.*rotation_size"):
        layer.load_state_dict(NVFP4Linear(64, 8).state_dict())


def test_a_fused_mlp_does_not_skip_the_rotation(real_device):
    mlp, x = GatedMLP(64, 96, device=real_device), torch.randn(4, 64, device=real_device)
    dense, report = mlp(x), nvfp4.quantize_model(mlp, rotation=64)
    assert [mlp.gate_proj.rotation, mlp.down_proj.rotation] == [64, 32]
    assert report.replaced["down_proj"] == "NVFP4 linear layer, rotated in blocks of 32"
    assert (mlp(x) - dense).norm() < 0.25 * dense.norm()
