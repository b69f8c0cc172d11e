"""The GEMV of a decoding step, with its norm, activation and residual."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline import nvfp4
from ridgeline.generation.step import Norm, ResidualStream
from ridgeline.ops.mlp import api, gemv_routes, reference
from ridgeline.ops.mlp.calls import ACTIVATIONS, UNGATED, GemvCall, Matrix
from ridgeline.ops.norm import reference as norm_reference
from ridgeline.ops.nvfp4 import reference as nvfp4_reference
from ridgeline.runtime import device as devices
from tests.common import GPUS, KIB, assert_accurate, skip_if_emulated
from tests.ops.nvfp4.common import E4M3


def layer(device, dtype, outputs, inputs, packed, bias):
    """Return it as a call holds it, and as the reference takes it."""
    weight = torch.randn(outputs, inputs) / inputs**0.5
    bias = torch.randn(outputs).to(device, dtype) if bias else None
    if packed == "fp8":
        codes = (torch.randint(127, (outputs, inputs)) + 128 * torch.randint(2, (outputs, inputs))).byte().view(E4M3)
        scales = (0.5 + torch.rand(outputs)) / (100 * inputs**0.5)
        exact = (codes.double() * scales[:, None]).to(device)
        return Matrix(codes.to(device), None, scales.to(device), bias), (exact, bias)
    if not packed:
        return api.as_matrix(weight.to(device, dtype), bias), (weight.to(device, dtype), bias)
    scales = torch.randint(40, 70, (outputs, inputs // 16), dtype=torch.uint8)
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    unit = (0.5 + torch.rand(outputs if outputs % 2 else ())) / inputs**0.5
    weight = nvfp4.NVFP4Tensor(codes, scales, unit).to(device)
    exact = nvfp4_reference.dequantize(weight.codes, weight.scales, weight.global_scale)
    return api.as_matrix(weight, bias), (exact, bias)


def check(
    device, rows, inputs, sizes, *, dtype=torch.bfloat16, stream=None, packed=False, bias=False, norm=None,
    residual=False, activation=None, size=1.0, offset=0,
):  # fmt: skip
    matrices, layers = zip(*(layer(device, dtype, outputs, inputs, packed, bias) for outputs in sizes), strict=True)
    x = (size * torch.randn(rows, inputs + offset)).to(device, (stream if norm else None) or dtype)[:, offset:]
    weight = (1 + torch.randn(inputs) / 4).to(device, dtype) if norm else None
    outputs = sizes[0] if activation else sum(sizes)
    added = torch.randn(outputs, rows).to(device, stream or dtype).T if residual else None
    code = ACTIVATIONS.index(activation) if activation else UNGATED
    call = GemvCall(x, weight, 0.25, norm == "outside", added, code, *(part for each in matrices for part in each))
    if device.type == "cuda":
        torch.cuda.synchronize()  # it reads the weights early

    def expected(wide):
        normed = x.to(dtype)
        if norm:
            normed = norm_reference.rms_norm(normed, weight, 0.25, eps_outside=norm == "outside", dtype=wide)[0]
        return reference.fused_gemv(normed.view(rows, inputs), layers, activation, added, wide)

    found = api.fused_gemv(call)
    assert_accurate(found, expected(torch.float64), expected(dtype))
    assert found.dtype == (stream if residual and stream else dtype)
    assert torch.equal(found, api.fused_gemv(call))


@given(
    rows=st.integers(1, 4),
    inputs=st.sampled_from([64, 192, 576, 1088]),
    sizes=st.lists(st.integers(24, 70), min_size=1, max_size=3),
    packed=st.sampled_from([False, True, "fp8"]),
    bias=st.booleans(),
    norm=st.sampled_from([None, "inside", "outside"]),
    residual=st.booleans(),
    offset=st.sampled_from([0, 1, 8]),
)
def test_each_operand_on_its_own(device, rows, inputs, sizes, packed, bias, norm, residual, offset):
    torch.manual_seed(0)
    rows = min(rows, 2) if packed is True else rows
    check(device, rows, inputs, sizes, packed=packed, bias=bias, norm=norm, residual=residual, offset=offset)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gate_and_up(device, activation, packed):
    if activation != "silu":
        skip_if_emulated(device)
    check(device, 2, 320, [405, 405], packed=packed, bias=True, norm="inside", activation=activation)


@pytest.mark.parametrize(
    ("rows", "inputs", "norm"), [(1, 8, "inside"), (1, 8192, "inside"), (1, 4104, "outside"), (2, 14336, None)]
)
def test_short_and_long_rows(device, rows, inputs, norm):
    if rows > 1 and not devices.why_no_kernels(device) and devices.gpu(device).shared_bytes < 100 * KIB:
        pytest.skip("on this GPU, two such rows take a norm and a GEMM of their own")
    check(device, rows, inputs, [83], norm=norm, residual=True)


@pytest.mark.parametrize(("rows", "packed"), [(1, False), (2, True), (3, False)])
def test_more_tiles_than_one_group(device, rows, packed):
    check(device, rows, 64, [1100 // rows, 17], packed=packed, bias=True, residual=True)


@pytest.mark.parametrize("inputs", [14336, 16448])  # the second is more than a CTA loads at once
def test_long_rows_of_4_bits(device, inputs):
    check(device, 1, inputs, [83], packed=True, residual=True)


def test_several_rows_that_take_two_bursts_each(device):
    if not devices.why_no_kernels(device) and devices.gpu(device).shared_bytes < 128 * KIB:
        pytest.skip("on this GPU, two such rows take a GEMM")
    check(device, 2, 16448, [19], packed=True)


@pytest.mark.parametrize(("rows", "inputs"), [(3, 2056), (1, 2112)])
def test_the_norm_s_result_comes_too(device, rows, inputs):
    matrix, dense = layer(device, torch.bfloat16, 70, inputs, False, False)
    x, weight = (torch.randn(rows, inputs) * torch.arange(1, rows + 1)[:, None]), 1 + torch.randn(inputs) / 4
    call = GemvCall(
        x.to(device, torch.bfloat16), weight.to(device, torch.bfloat16), 0.25, False, None, UNGATED, *matrix
    )
    if device.type == "cuda":
        torch.cuda.synchronize()  # it reads the weights early

    def expected(dtype):
        normed = norm_reference.rms_norm(call.x, call.norm, 0.25, dtype=dtype)[0]
        return reference.fused_gemv(normed, [dense], None, None, dtype), normed

    for results in zip(api.fused_gemv_and_normed(call), expected(torch.float64), expected(torch.bfloat16), strict=True):
        assert_accurate(*results)
    with pytest.raises(ValueError, match="needs a norm"):
        api.fused_gemv_and_normed(call._replace(norm=None))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("is_pending", [False, True])
def test_a_router_and_its_experts_get_the_whole_stream(device, packed, is_pending):
    matrix, dense = layer(device, torch.bfloat16, 32, 128, packed, False)
    first, second = torch.randint(-8, 8, (2, 2, 128)).to(device, torch.bfloat16)  # so that their sum is exact
    weight, stream = (1 + torch.randn(128) / 4).to(first), ResidualStream(first if is_pending else first + second)
    if is_pending:
        stream.add(second)
    if device.type == "cuda":
        torch.cuda.synchronize()  # it reads the weights early

    def expected(dtype):
        normed = norm_reference.rms_norm(first + second, weight, 0.25, dtype=dtype)[0]
        return reference.fused_gemv(normed, [dense], None, None, dtype), normed

    found = stream.project_and_normed(Norm(weight, 0.25), matrix)
    for results in zip(found, expected(torch.float64), expected(torch.bfloat16), strict=True):
        assert_accurate(*results)


@pytest.mark.parametrize("options", [{"norm": "inside"}, {"residual": True}])
def test_a_float32_stream(device, options):
    check(device, 2, 256, [40], stream=torch.float32, **options)


@pytest.mark.parametrize(
    ("dtype", "size", "gain"),
    [
        (torch.bfloat16, 1e12, 8),
        (torch.bfloat16, 1e-12, 2**-10),
        (torch.float16, 1e4, 8),
        (torch.float16, 1e-4, 2**-10),
    ],
)
def test_a_stream_of_any_size_is_normalised(device, dtype, size, gain):
    x, (matrix, dense) = (size * torch.randn(1, 256)).to(device, dtype), layer(device, dtype, 64, 256, True, False)
    weight = torch.full_like(x[0], gain)
    exact = reference.fused_gemv(x.double() / x.double().square().mean().sqrt() * gain, [dense], None, None)
    found = api.fused_gemv(GemvCall(x, weight, 0.0, False, None, UNGATED, *matrix))
    torch.testing.assert_close(found.double(), exact, rtol=0.02, atol=0.02 * float(exact.std()))


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_model_s_sizes(packed):
    device = torch.device("cuda")
    check(device, 1, 4096, [4096, 1024, 1024], packed=packed, norm="inside")
    check(device, 2, 4096, [14336, 14336], packed=packed, norm="inside", activation="silu")


def test_what_no_kernel_takes_is_known_beforehand(kernel_device):
    x, weight = torch.ones(2, 64, device=kernel_device).bfloat16(), torch.ones(33, 64, device=kernel_device).bfloat16()
    call = GemvCall(x, None, 0.0, False, None, UNGATED, weight, None, None, None)
    assert api.has_gemv_kernel(call)
    for change in (
        {"x": x.repeat(5, 1)},
        {"x": x.float(), "weight0": weight.float()},
        {"weight0": weight.T.contiguous().T},
        {"weight0": weight.flatten()[1 : 1 + 64 * 32].view(32, 64)},
        {"bias0": weight[:, 0].float()},
    ):
        assert not api.has_gemv_kernel(call._replace(**change))


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("format", "too_many"), [("dense", 5), ("fp8", 9), ("nvfp4", 3)])
def test_one_row_of_a_large_model_has_a_route(gpu, format, too_many):
    assert gemv_routes.choose(gpu, 1, 14336, format, False).shared_bytes <= gpu.shared_bytes
    assert gemv_routes.choose(gpu, too_many, 4096, format, False) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp8_weights_with_the_most_rows(device, dtype):
    if dtype == torch.float16:
        skip_if_emulated(device)
    check(device, 8, 1168, [40, 40], dtype=dtype, packed="fp8", norm="inside", activation="silu")
