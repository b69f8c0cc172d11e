"""Quantising, dequantising and swizzling on every back end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline import nvfp4
from ridgeline.ops.nvfp4 import reference
from tests.common import DTYPES
from tests.ops.nvfp4.common import assert_same, every_value, exact, random_scales, random_weight, shifted


def check_quantize(w, **keywords):
    found = nvfp4.quantize(w, **keywords)
    assert found.shape == w.shape
    assert_same(exact(found), reference.quantize(w, found.global_scale))
    return found


def block_errors(w, found):
    return (exact(found) - w).unflatten(-1, (-1, 16)).square().sum(-1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantize_rounds_to_nearest(device, dtype):
    w = (torch.randn(232, 464) * torch.logspace(-6, 1, 232)[:, None]).to(device, dtype)
    assert check_quantize(w).global_scale.item() == (w.cpu().float().abs().max() / 2688).item()


@given(st.lists(st.integers(0, 9), max_size=2), st.integers(0, 40), st.sampled_from(DTYPES), st.data())
def test_any_shape_stride_and_offset(device, leading, blocks, dtype, data):
    torch.manual_seed(blocks)
    changes = st.sampled_from([lambda x: x, shifted, lambda x: torch.stack([x, x], -1)[..., 1]])
    given_scale = data.draw(st.sampled_from([None, 0.0007, (torch.rand(leading) / 500 + 1e-4).to(device)]))
    w = data.draw(changes)(torch.randn(*leading, 16 * blocks).to(device, dtype))
    found = check_quantize(w, global_scale=given_scale)
    parts = (found.codes, found.scales.view(torch.uint8), found.global_scale)
    expanded = nvfp4.NVFP4Tensor(*(data.draw(changes)(part) for part in parts)).dequantize(dtype)
    torch.testing.assert_close(expanded, exact(found).to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_ties_go_to_even_and_large_values_saturate(device, dtype):
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=device, dtype=dtype)
    found = nvfp4.quantize(torch.cat([ties, -ties]), global_scale=1)
    assert found.dequantize().tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -6, 0, -1, -1, -2, -2, -4, -4]
    huge = torch.full((16,), torch.finfo(dtype).max, device=device, dtype=dtype)
    assert (nvfp4.quantize(huge, global_scale=2**-20).dequantize() == 2688 * 2**-20).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("global_scale", [1, 5.75 / 2688, 3e-7, 30])
def test_values_beside_each_boundary_under_each_scale(device, dtype, global_scale):
    units = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None] * global_scale
    nearest = (units * torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])).to(dtype).view(torch.int16)
    top = (6 * units).to(dtype).view(torch.int16)
    blocks = [torch.cat([top, top, (nearest + step).clamp(min=0), nearest], 1) for step in (-1, 1)]
    w = torch.cat(blocks).view(dtype).nan_to_num(0) * torch.tensor([1, -1], dtype=dtype).repeat(8)
    check_quantize(w.to(device), global_scale=global_scale)


@pytest.mark.parametrize("search", [False, True])
def test_zeros_have_finite_scales(device, search):
    found = nvfp4.quantize(torch.zeros(3, 32, device=device), search=search)
    assert found.scales.float().isfinite().all()
    assert (1 / found.global_scale).isfinite()
    assert not found.dequantize().any()


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("size", [1e-30, 1e37])
def test_very_small_and_very_large_tensors(device, search, size):
    w = torch.randn(8, 64, device=device) * size
    assert (nvfp4.quantize(w, search=search).dequantize().double() - w).norm() < 0.11 * w.double().norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_what_is_not_finite_becomes_nan(device, dtype, bad):
    w = torch.randn(2, 32).to(device, dtype)
    w[1, 3] = bad
    assert nvfp4.quantize(w).dequantize().isnan().all()
    assert nvfp4.quantize(w, global_scale=0.01).dequantize().isnan().view(4, 16).sum(1).tolist() == [0, 0, 16, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_search_finds_the_best_of_its_scales(device, dtype):
    w = torch.randn(64, 256).to(device, dtype)
    found = nvfp4.quantize(w, search=True)
    assert found.global_scale.item() == pytest.approx(w.abs().max().item() / 1536)
    nearest = nvfp4.quantize(w, global_scale=found.global_scale)
    grid = torch.tensor(reference.MAGNITUDES, device=device, dtype=torch.float64)
    errors = []
    for offset in range(-2, 7):
        scales = (nearest.scales.view(torch.uint8).int() + offset).clamp(1, 126).byte().view(nearest.scales.dtype)
        choices = (scales.double() * found.global_scale)[..., None, None] * grid
        errors.append((w.abs().view(64, 16, 16, 1) - choices).square().amin(-1).sum(-1))
    torch.testing.assert_close(block_errors(w, found), torch.stack(errors).amin(0), rtol=1e-4, atol=0)
    assert block_errors(w, found).sum() < 0.8 * block_errors(w, nearest).sum()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_and_scale_is_exact(device, dtype):
    values = every_value(device)
    assert_same(nvfp4.dequantize(values, dtype), exact(values))


def test_dequantize_with_a_scale_for_each_row(device):
    weight = random_weight(300, 80, device, per_row=True)
    torch.testing.assert_close(weight.dequantize().double(), exact(weight), rtol=2e-7, atol=0)


def test_nothing_is_written_out_of_bounds(kernel_device, monkeypatch, guard_bands):
    check_quantize(torch.randn(63, 80, device=kernel_device)).dequantize(torch.bfloat16)


@given(st.integers(0, 300), st.integers(0, 13))
def test_swizzling(real_device, rows, columns):
    scales = random_scales((rows, columns)).to(real_device)
    swizzled, tiles = nvfp4.swizzle_scales(scales), -(-columns // 4)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    expected = torch.zeros(-(-rows // 128) * tiles * 512)
    expected[(r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales.float().cpu()
    assert torch.equal(swizzled.float().cpu(), expected)
    assert torch.equal(nvfp4.unswizzle_scales(swizzled, rows, columns).float(), scales.float())
