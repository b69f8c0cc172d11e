"""Inputs and comparisons for the NVFP4 tests."""

import torch

from ridgeline import nvfp4
from ridgeline.ops.nvfp4 import reference
from tests.common import assert_accurate

E4M3 = torch.float8_e4m3fn
SIXES = 0x77


def random_bytes(shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def random_scales(shape):
    """Every finite scale, the negative and subnormal ones too."""
    return (random_bytes(shape, 0, 127) | random_bytes(shape, 0, 2) << 7).view(E4M3)


def random_weight(outputs, width, device, per_row=False):
    global_scale = (torch.rand((outputs,) if per_row else ()) + 0.5) / 2688
    codes, scales = random_bytes((outputs, width // 2)), random_scales((outputs, width // 16))
    return nvfp4.NVFP4Tensor(codes, scales, global_scale).to(device)


def sixes(outputs, width, scale, global_scale, device):
    codes = torch.full((outputs, width // 2), SIXES, dtype=torch.uint8)
    return nvfp4.NVFP4Tensor(codes, torch.full((outputs, width // 16), scale).to(E4M3), global_scale).to(device)


def every_value(device):
    """Row r holds the 16 codes under scale byte r."""
    codes = torch.arange(16, dtype=torch.uint8)
    scales = torch.arange(256, dtype=torch.uint8)[:, None]
    return nvfp4.NVFP4Tensor((codes[::2] | codes[1::2] << 4).repeat(256, 1), scales, 1.0).to(device)


def exact(weight):
    return reference.dequantize(weight.codes, weight.scales, weight.global_scale)


def check_linear(x, weight, bias=None):
    y, w = nvfp4.linear(x, weight, bias), exact(weight)
    assert y.dtype == x.dtype
    assert y.is_contiguous()
    assert_accurate(y, reference.linear(x, w, bias), reference.linear(x, w, bias, x.dtype))
    return y


def gemv_operands(outputs, width, matrices, device, vector_rows=2):
    """In GPU MODE's layout. The vectors' scales are small, so that float16 holds the result."""
    a, b = (random_bytes((matrices, rows, width // 2)) for rows in (outputs, vector_rows))
    sfa = random_scales((matrices, outputs, width // 16))
    sfb = random_bytes((matrices, vector_rows, width // 16), 0, 40).view(E4M3)
    return [operand.to(device).permute(1, 2, 0) for operand in (a, b, sfa, sfb)]


def shifted(tensor, elements=1):
    """The same values and strides at another address."""
    storage = tensor.new_empty(tensor.numel() + elements)
    return storage.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


def assert_same(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=0, equal_nan=True)
