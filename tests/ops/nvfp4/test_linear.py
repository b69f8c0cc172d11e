"""nvfp4.linear on every back end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline import nvfp4
from ridgeline.ops.nvfp4 import operations, portable, reference
from tests.common import DTYPES, assert_accurate
from tests.ops.nvfp4.common import assert_same, check_linear, every_value, exact, random_weight, shifted, sixes

ROUTE_ROWS = [1, 5, 600]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", ROUTE_ROWS)
@pytest.mark.parametrize(("outputs", "width"), [(1, 16), (63, 80), (232, 464), (40, 576), (24, 2304)])
def test_shapes(device, dtype, rows, outputs, width):
    weight = random_weight(outputs, width, device, per_row=outputs == 63)
    check_linear(torch.randn(rows, width).to(device, dtype), weight, torch.randn(outputs, device=device))


@given(st.data())
def test_any_shape_stride_and_offset(device, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    leading = data.draw(st.lists(st.integers(0, 4), max_size=3))
    outputs, width = data.draw(st.integers(0, 70)), 16 * data.draw(st.sampled_from([0, 1, 3, 4, 16, 21]))

    def disturbed(tensor):
        kind = data.draw(st.sampled_from(["dense", "shifted", "padded", "sliced", "transposed", "repeated"]))
        if kind == "padded":
            return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]
        if kind == "sliced":
            return torch.stack([tensor, tensor], -1)[..., 1]
        if kind == "transposed":
            return tensor.transpose(0, -1).contiguous().transpose(0, -1)
        if kind == "repeated":
            return tensor[:1].expand(tensor.shape)
        return shifted(tensor) if kind == "shifted" else tensor

    dense = random_weight(outputs, width, device, per_row=True)
    parts = (dense.codes, dense.scales.view(torch.uint8), dense.global_scale)
    x = disturbed(torch.randn(*leading, width).to(device, data.draw(st.sampled_from([torch.float32, torch.float16]))))
    weight, bias = nvfp4.NVFP4Tensor(*map(disturbed, parts)), disturbed(torch.randn(outputs, device=device))
    found, expected = nvfp4.linear(x, weight, bias), reference.linear(x, exact(weight), bias)
    tolerance = 2e-5 if x.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)


def test_one_plan_serves_aligned_and_misaligned_addresses(kernel_device):
    weight, x = random_weight(20, 256, kernel_device), torch.randn(1, 256).to(kernel_device, torch.bfloat16)
    moved = nvfp4.NVFP4Tensor(shifted(weight.codes), shifted(weight.scales), weight.global_scale)
    results = [nvfp4.linear(*pair) for pair in [(x, weight), (shifted(x), weight), (x, moved), (x, weight)]]
    assert len(operations.LINEAR.plans) == 1
    assert all(torch.equal(y, results[0]) for y in results)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 16])
def test_every_code_and_scale_is_exact_and_nan_stays_nan(device, dtype, rows):
    weight, eye = every_value(device), torch.eye(16, device=device, dtype=dtype)
    assert_same(torch.cat([nvfp4.linear(x, weight) for x in eye.split(rows)]), exact(weight).T)


@pytest.mark.parametrize("rows", ROUTE_ROWS)
def test_known_values(device, rows):
    def product(weight):
        return nvfp4.linear(torch.ones(rows, weight.shape[1], device=device, dtype=torch.float16), weight)[-1].tolist()

    assert product(sixes(1, 16, 448.0, 1 / 3584, device)) == [12]
    assert product(sixes(3, 16, 1.0, 1 / torch.tensor([1.0, 2, 4]), device)) == [96, 48, 24]
    assert product(sixes(1, 4096, 448.0, 1 / 2688, device)) == [4096]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("exponents", [(-110, -110), (100, 100), (-110, 100), (100, -110)])
def test_bf16_keeps_its_range(device, rows, exponents):
    sizes = torch.linspace(*exponents, 4096).exp2()
    check_linear((torch.randn(rows, 4096) * sizes).to(device, torch.bfloat16), random_weight(40, 4096, device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_stays_in_its_row(device, dtype):
    x, weight = torch.randn(3, 80).to(device, dtype), random_weight(20, 80, device)
    x[1, 79] = torch.nan
    assert nvfp4.linear(x, weight).isnan().sum(1).tolist() == [0, 20, 0]
    assert nvfp4.linear(x[1], weight).isnan().all()


@pytest.mark.parametrize("rows", [1, 5])
def test_nothing_is_written_out_of_bounds(kernel_device, guard_bands, rows):
    check_linear(torch.randn(rows, 80).to(kernel_device, torch.bfloat16), random_weight(63, 80, kernel_device))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("chunk_values", [2**28, 1])
def test_gradients(device, dtype, chunk_values, monkeypatch):
    monkeypatch.setattr(operations, "_CHUNK_VALUES", chunk_values)
    monkeypatch.setattr(portable, "_GEMM_CHUNK_VALUES", chunk_values)
    weight = random_weight(300, 272, device, per_row=True)
    x, bias = (
        torch.randn(2, 300, 272).to(device, dtype).requires_grad_(),
        torch.randn(300, device=device).requires_grad_(),
    )
    dy = torch.randn(2, 300, 300).to(device, dtype)
    found = torch.autograd.grad(check_linear(x, weight, bias), (x, bias), dy)
    wide = [x.detach().double().requires_grad_(), bias.detach().double().requires_grad_()]
    right = torch.autograd.grad(reference.linear(wide[0], exact(weight), wide[1]), wide, dy.double())
    plain = torch.autograd.grad(reference.linear(x, exact(weight), bias, dtype), (x, bias), dy)
    for triple in zip(found, right, plain, strict=True):
        assert_accurate(*triple)


def test_the_backward_pass_keeps_only_the_packed_weights(device):
    weight, saved = random_weight(32, 64, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        x = torch.randn(3, 64, device=device, requires_grad=True)
        y = nvfp4.linear(x, weight)
    assert sum(tensor.nbytes for tensor in saved) == weight.nbytes
    y.sum().backward()
    assert_accurate(x.grad, exact(weight).sum(0).expand(3, 64))


def test_derivatives_of_every_kind_in_float64():
    weight = random_weight(5, 16, "cpu")
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 16), (5,))]

    def function(x, bias):
        return nvfp4.linear(x, weight, bias).sin()

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)
    assert_accurate(torch.func.jacrev(lambda x: nvfp4.linear(x, weight))(inputs[0][0]), exact(weight))


@pytest.mark.parametrize("expands", [False, True])
def test_a_result_can_be_changed_in_place(device, monkeypatch, expands):
    if expands:
        monkeypatch.setattr("ridgeline.ops.nvfp4.routes.choose_parts", lambda *_: [])
    x, weight = torch.randn(2, 3, 64, device=device, requires_grad=True), random_weight(8, 64, device)
    y = nvfp4.linear(x, weight, torch.randn(8, device=device))
    y *= 2
    y.sum().backward()
    assert_accurate(x.grad, 2 * exact(weight).sum(0).expand(2, 3, 64))
