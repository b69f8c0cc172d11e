"""Bad arguments are named before any launch."""

import pytest
import torch

from ridgeline import nvfp4
from ridgeline.nn import NVFP4Linear
from tests.ops.nvfp4.common import gemv_operands, random_weight

W, X = random_weight(4, 32, "cpu"), torch.ones(2, 32)
A, B, SFA, SFB = gemv_operands(4, 32, 2, "cpu")
OUT = torch.zeros(4, 1, 2, dtype=torch.float16)
CASES = [
    (lambda: nvfp4.quantize(torch.ones(4, 232)), ValueError, r"w has shape \(4, 232\), expected .* multiple of 16"),
    (lambda: nvfp4.quantize(X.int()), TypeError, "w has dtype torch.int32"),
    (lambda: nvfp4.quantize([1.0]), TypeError, "w must be a tensor"),
    (lambda: nvfp4.quantize(X, global_scale=0), ValueError, "global_scale is 0, expected a positive"),
    (lambda: nvfp4.quantize(X, global_scale=1e-50), ValueError, "is 1e-50, expected a number that float32 holds"),
    (lambda: nvfp4.quantize(X, global_scale=1e39), ValueError, "expected a number that float32 holds"),
    (lambda: nvfp4.NVFP4Tensor(W.codes, W.scales, 1e-50), ValueError, "expected a number that float32 holds"),
    (lambda: nvfp4.quantize(X, global_scale=torch.ones(3)), ValueError, r"global_scale has shape \(3,\)"),
    (lambda: nvfp4.NVFP4Tensor(W.codes[:, :12], W.scales, 1), ValueError, "K a multiple of 16"),
    (lambda: nvfp4.NVFP4Tensor(W.codes.char(), W.scales, 1), TypeError, "codes has dtype torch.int8"),
    (lambda: nvfp4.NVFP4Tensor(W.codes, W.scales.bfloat16(), 1), TypeError, "scales has dtype torch.bfloat16"),
    (lambda: nvfp4.NVFP4Tensor(W.codes, nvfp4.swizzle_scales(W.scales), 1), ValueError, r"scales has shape \(512,\)"),
    (lambda: nvfp4.NVFP4Tensor(W.codes, W.scales, torch.ones(()).half()), TypeError, "global_scale has dtype"),
    (lambda: nvfp4.NVFP4Tensor(W.codes, W.scales, torch.ones((), requires_grad=True)), ValueError, "requires a grad"),
    (lambda: W.to(torch.float16), TypeError, "for another dtype, use dequantize"),
    (lambda: W.dequantize(torch.int8), TypeError, "dtype is torch.int8"),
    (lambda: nvfp4.linear(X, X), TypeError, "weight must be an NVFP4Tensor, got Tensor"),
    (lambda: nvfp4.linear(X[:, :16], W), ValueError, r"x has shape \(2, 16\), expected \(..., K\) = \(2, 32\)"),
    (lambda: nvfp4.linear(X[0, 0], W), ValueError, r"x has shape \(\)"),
    (lambda: nvfp4.linear(X, W.to("meta")), ValueError, "weight is on meta"),
    (lambda: nvfp4.linear(X, nvfp4.quantize(X[0])), ValueError, r"weight has shape \(32,\), expected \(N, K\)"),
    (lambda: nvfp4.linear(X, W, torch.ones(5)), ValueError, r"bias has shape \(5,\)"),
    (lambda: nvfp4.gemv(A[..., 0], B, SFA, SFB), ValueError, r"a has shape \(4, 16\), expected \(M, K/2, L\)"),
    (lambda: nvfp4.gemv(A, B[:0], SFA, SFB), ValueError, r"b has shape \(0, 16, 2\)"),
    (lambda: nvfp4.gemv(A, B, SFA[:3], SFB), ValueError, r"sfa has shape \(3, 2, 2\)"),
    (lambda: nvfp4.gemv(A, B, SFA, SFB.half()), TypeError, "sfb has dtype torch.float16"),
    (lambda: nvfp4.gemv(A, B, SFA, SFB, OUT.float()), TypeError, "out has dtype torch.float32"),
    (lambda: nvfp4.gemv(A, B, SFA, SFB, OUT[:1].expand(4, 1, 2)), ValueError, "its elements overlap"),
    (lambda: nvfp4.unswizzle_scales(W.scales, 4, 2), ValueError, "swizzled has 8 scales, expected 128 x 4"),
    (lambda: nvfp4.swizzle_scales(X), TypeError, "scales has dtype torch.float32"),
    (lambda: NVFP4Linear(232, 4), ValueError, "in_features is 232, expected a multiple of 16"),
    (lambda: NVFP4Linear.from_weight(W, torch.ones(5)), ValueError, r"bias has shape \(5,\)"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES, ids=[message for *_, message in CASES])
def test_the_error(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
