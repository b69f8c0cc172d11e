"""nvfp4.gemv on every back end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline import nvfp4
from ridgeline.ops.nvfp4 import reference
from tests.ops.nvfp4.common import E4M3, assert_same, every_value, gemv_operands, shifted


def check(operands, **keywords):
    y = nvfp4.gemv(*operands, **keywords)
    assert y.dtype == torch.float16
    torch.testing.assert_close(y.double(), reference.gemv(*operands), rtol=1e-3, atol=1e-3)
    return y


@pytest.mark.parametrize("shape", [(1, 16, 1), (63, 80, 3), (232, 464, 2), (40, 576, 1), (24, 4352, 2)])
def test_shapes(device, shape):
    check(gemv_operands(*shape, device))


@given(st.integers(0, 40), st.sampled_from([0, 1, 3, 4, 16, 21]), st.integers(1, 3), st.data())
def test_any_shape_stride_and_offset(device, outputs, blocks, matrices, data):
    torch.manual_seed(outputs)
    changes = st.sampled_from([lambda operand: operand, shifted, torch.Tensor.contiguous])
    check([data.draw(changes)(operand) for operand in gemv_operands(outputs, 16 * blocks, matrices, device)])


def test_every_code_and_scale_is_exact_on_either_side(device):
    values = every_value(device)
    codes, scales = values.codes, values.scales
    units = nvfp4.quantize(torch.eye(16, device=device), global_scale=1 / 6)  # sixes under scales of 1
    eighths = torch.full((16, 1), 0.125, device=device).to(E4M3)
    expected = (0.75 * reference.dequantize(codes, scales)).half()

    def matrices(part, count):
        return part[..., None].expand(-1, -1, count)

    assert_same(
        nvfp4.gemv(matrices(codes, 16), units.codes.T[None], matrices(scales, 16), eighths.T[None])[:, 0], expected
    )
    assert_same(
        nvfp4.gemv(matrices(units.codes, 256), codes.T[None], matrices(eighths, 256), scales.T[None])[:, 0], expected.T
    )


def test_sums_pass_through_values_that_float16_cannot_hold(device):
    a = torch.tensor([0x77] * 128 + [0xFF] * 128 + [0x01] + [0] * 7, dtype=torch.uint8, device=device).view(1, -1, 1)
    scales = torch.tensor([448.0] * 32 + [64], device=device).to(E4M3).view(1, -1, 1)
    assert nvfp4.gemv(a, torch.full_like(a, 0x77), scales, scales).item() == 0.5 * 6 * 64 * 64


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs PyTorch 2.8")
def test_the_task_s_own_call(device):
    a, b, sfa, sfb = gemv_operands(130, 256, 2, device, vector_rows=128)
    out = torch.empty(2, 130, 1, dtype=torch.float16, device=device).permute(1, 2, 0)
    assert nvfp4.gemv(a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2), sfa, sfb, out) is out
    assert torch.equal(out, check([a, b, sfa, sfb]))


def test_only_out_is_written(device):
    buffer = torch.zeros(70, 3, 6, dtype=torch.float16, device=device)
    out = buffer[3:66, 1:2, ::2]
    check(gemv_operands(63, 80, 3, device), out=out)
    out.zero_()
    assert not buffer.any()
