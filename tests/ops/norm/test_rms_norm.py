"""rms_norm against its definition, and among PyTorch's features."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from ridgeline.ops.norm import operations, reference, routes
from ridgeline.ops.norm.calls import NormCall
from tests.common import DTYPES, assert_accurate, assert_follows_a_side_stream, assert_gradients, skip_if_emulated


def operands(rows, width, device, dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype) for shape in ((rows, width), width, (rows, width))]


def check(x, weight, residual=None, eps=1e-6, eps_outside=False):
    def run():
        found = ridgeline.rms_norm(x, weight, eps, residual=residual, eps_outside=eps_outside)
        return [found] if residual is None else list(found)

    def exact(dtype):
        return reference.rms_norm(x, weight, eps, residual, eps_outside, dtype)

    for found, like, right, plain in zip(run(), (x, residual), exact(torch.float64), exact(x.dtype), strict=False):
        assert found.dtype == like.dtype
        assert_accurate(found, right, plain)
    assert_gradients(run, exact, [x, weight, residual])


@pytest.mark.parametrize("eps_outside", [False, True])
def test_the_two_places_of_epsilon(device, eps_outside):
    x, weight = torch.tensor([[3.0, -3.0]], device=device), torch.tensor([1.0, 2.0], device=device)
    y = ridgeline.rms_norm(x, weight, 7, eps_outside=eps_outside)
    torch.testing.assert_close(y.cpu(), torch.tensor([[3.0, -6.0]]) / (10 if eps_outside else 4))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [128, 1001, 1920, 8200, routes.WIDEST])
def test_accuracy(device, dtype, width):
    if (dtype, width) not in ((torch.bfloat16, 1920), (torch.float16, 128), (torch.float32, 8200)):
        skip_if_emulated(device)
    check(*operands(37, width, device, dtype))


@given(rows=st.integers(1, 150), width=st.sampled_from([5, 520]), has=st.tuples(*[st.booleans()] * 3))
def test_any_rows_and_options(device, rows, width, has):
    torch.manual_seed(0)
    x, weight, residual = operands(rows, width, device)
    check(x, weight if has[0] else None, residual if has[1] else None, 0.25, has[2])


def test_a_float32_stream_stays_so_under_autocast(device):
    x, weight, residual = operands(9, 128, device)
    with torch.autocast(device.type, torch.bfloat16):
        y, h = ridgeline.rms_norm(x.bfloat16(), weight, residual=residual)
    assert y.dtype == torch.bfloat16 and torch.equal(h, x.bfloat16() + residual)
    check(x.bfloat16(), weight, residual)


@pytest.mark.parametrize("size", [1e-12, 1e15])
@pytest.mark.parametrize("eps_outside", [False, True])
def test_evo2_s_range(device, size, eps_outside):
    x, weight, _ = operands(4, 520, device)
    check(size * x, weight, eps_outside=eps_outside)


def test_a_row_of_zeros_has_gradients_and_a_nan_stays_in_its_row(device):
    x, weight, _ = operands(4, 5, device)
    x[1] = 0
    check(x, weight, eps=0.5, eps_outside=True)
    x = x.detach().index_fill(0, torch.tensor([2], device=device), math.nan)
    assert ridgeline.rms_norm(x, weight).isnan().any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (2, 0, 5)], ids=str)
def test_empty(device, shape):
    x, weight = (torch.ones(each, device=device, requires_grad=True) for each in (shape, shape[-1]))
    dx, dweight = torch.autograd.grad(ridgeline.rms_norm(x, weight).sum(), (x, weight))
    assert dx.shape == shape and dweight.tolist() == [0] * shape[-1]


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_alone_has_gradients(device, used):
    x, weight, residual = operands(3, 5, device)
    assert_gradients(
        lambda: [ridgeline.rms_norm(x, weight, residual=residual)[used]],
        lambda dtype: [reference.rms_norm(x, weight, residual=residual, dtype=dtype)[used]],
        [x, weight, residual],
    )


def test_the_sum_is_saved_in_place_of_its_terms(device):
    (x, weight, residual), saved = operands(3, 5, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        _, h = ridgeline.rms_norm(x.requires_grad_(), weight, residual=residual)
    assert saved == [h.data_ptr(), weight.data_ptr()]


@pytest.mark.parametrize("eps_outside", [False, True])
def test_gradcheck_of_both_orders(eps_outside):
    leaves = [each.requires_grad_() for each in operands(3, 5, "cpu", torch.float64)]

    def run(x, weight, residual):
        return ridgeline.rms_norm(x, weight, 0.3, residual=residual, eps_outside=eps_outside)

    assert torch.autograd.gradcheck(run, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, leaves)


def test_one_compilation_serves_every_count_of_rows(real_device):
    def run(x, weight, residual):
        y, h = ridgeline.rms_norm(x, weight, 1e-5, residual=residual)
        return ridgeline.rms_norm(y * h, weight, eps_outside=True)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 70):
            leaves = [each.requires_grad_() for each in operands(rows, 16, real_device)]
            torch.testing.assert_close(*(torch.autograd.grad(f(*leaves)[:, 0].sum(), leaves) for f in (compiled, run)))
    call, checks = NormCall(*leaves, 1e-6, True), ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(operations.NORM.registered, (False, *call), test_utils=checks)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(())}, ValueError, r"x has shape \(\)"),
        ({"x": torch.ones(2, 4).long()}, TypeError, "x has dtype"),
        ({"weight": torch.ones(3)}, ValueError, r"weight has shape \(3,\)"),
        ({"residual": torch.ones(4)}, ValueError, r"residual has shape \(4,\)"),
        ({"residual": torch.ones(2, 4).half()}, TypeError, "residual has dtype torch.float16"),
        ({"eps": None}, TypeError, "eps must be a number"),
        *(({"eps": eps}, ValueError, "eps is") for eps in (-1e-6, 1e-50, math.nan, math.inf)),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        ridgeline.rms_norm(**{"x": torch.ones(2, 4), "weight": torch.ones(4)} | changes)


@pytest.mark.parametrize("width", [routes.WIDEST_RAGGED + 1, routes.WIDEST + 8])
def test_a_row_that_is_too_wide_falls_back_visibly(kernel_device, width):
    with pytest.raises(ridgeline.FallbackError, match="the kernels take rows of up to"):
        ridgeline.rms_norm(torch.ones(width, device=kernel_device), None)


@pytest.mark.gpu
def test_a_side_stream():
    x, weight, residual = operands(300, 4096, "cuda")
    assert_follows_a_side_stream(lambda x: ridgeline.rms_norm(x, weight, residual=residual), x)


@pytest.mark.gpu
def test_more_than_2_to_31_elements(large_gpu):
    x = torch.randn(2**19 + 3, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    y, last = ridgeline.rms_norm(x, None), x[-3:].detach().requires_grad_()
    alone = ridgeline.rms_norm(last, None)
    assert torch.equal(y[-3:], alone)
    assert torch.equal(torch.autograd.grad(y, x, x)[0][-3:], torch.autograd.grad(alone, last, last)[0])
