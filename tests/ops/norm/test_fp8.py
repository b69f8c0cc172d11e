"""The rounding of rows to FP8, alone and fused into the norm."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from ridgeline.ops.norm import reference, routes
from ridgeline.ops.norm.api import rms_norm_fp8, to_fp8
from tests.common import GPUS, skip_without_fp8


def values(rows):
    return rows.codes.cpu().double() * rows.scales.cpu()


@pytest.fixture
def device(device):
    skip_without_fp8(device)
    return device


def test_a_row_by_hand(device):
    rows = to_fp8(torch.tensor([[3.0, -1.0625, 1.1875, 2**-15, 2**-17] + [0] * 11], device=device))
    assert rows.scales.tolist() == [[2**-6]]
    assert values(rows)[0, :5].tolist() == [3, -1, 1.25, 2**-15, 0]  # ties go to the even code


def test_every_bfloat16_below_a_row_s_largest(device):
    every = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    x = every.where(every.abs() < 256, 0).view(512, 128).index_fill(1, torch.tensor([0]), 255)
    assert torch.equal(values(to_fp8(x.to(device))), reference.to_fp8(x))


@given(rows=st.integers(0, 70), sizes=st.tuples(*[st.sampled_from([0, 1e-19, 1, 1e12])] * 2))
def test_a_product_of_any_size(device, rows, sizes):
    torch.manual_seed(0)
    x, factor = (size * torch.randn(rows, 528) ** 3 for size in sizes)
    assert torch.equal(values(to_fp8(x.to(device), factor.to(device))), reference.to_fp8(x * factor))


@pytest.mark.parametrize("width", [11264, routes.WIDEST_TO_FP8])
def test_an_mlp_s_widths(device, width):
    x, factor = torch.randn(2, 3, width).bfloat16()
    assert torch.equal(values(to_fp8(x.to(device), factor.to(device))), reference.to_fp8(x * factor))


@pytest.mark.parametrize(("width", "has_residual"), [(128, False), (4096, True)])
def test_fusing_it_into_the_norm_changes_no_bit(device, width, has_residual):
    x, other = torch.randn(2, 3, 7, width).to(device, torch.bfloat16)
    options = {"residual": other if has_residual else None, "eps_outside": True}
    found, plain = (norm(x, other[0, 0], 0.1, **options) for norm in (rms_norm_fp8, ridgeline.rms_norm))
    if has_residual:
        assert torch.equal(found[1], plain[1])
        found, plain = found[0], plain[0]
    assert torch.equal(values(found), reference.to_fp8(plain.cpu()))


@pytest.mark.parametrize("fault", [math.inf, math.nan])
def test_a_value_that_is_not_finite_spoils_its_row_alone(device, fault):
    x = torch.ones(3, 128)
    x[1, 77] = fault
    assert values(to_fp8(x.to(device))).isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([torch.ones(2, 24)], ValueError, "multiple of 16"),
        ([torch.ones(2, 16).double()], TypeError, "float64"),
        ([torch.ones(2, 16), torch.ones(16)], ValueError, "factor has shape"),
        ([torch.ones(2, 16), torch.ones(2, 16).half()], TypeError, "factor has dtype"),
        ([torch.ones(2, 16, requires_grad=True)], RuntimeError, "no gradients"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        to_fp8(*arguments)


def test_what_has_no_kernel():
    assert "sm_80" in routes.why_no_fp8_kernel(16, routes.WIDEST, GPUS[0])
    assert "rows of up to" in routes.why_no_fp8_kernel(routes.WIDEST + 16, routes.WIDEST, GPUS[1])
