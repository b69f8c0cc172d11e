"""Check the family's calls."""

from __future__ import annotations

import torch
from torch import Tensor

from ridgeline.ops.hadamard import checks as hadamard_checks
from ridgeline.ops.nvfp4.calls import (
    BLOCK,
    BLOCK_BYTES,
    SCALE_DTYPE,
    DequantizeCall,
    GemvCall,
    LinearCall,
    QuantizeCall,
    RotateCall,
)
from ridgeline.runtime import checks

_SCALE_DTYPES = (SCALE_DTYPE, torch.uint8)


def _typed(name: str, value: Tensor, leader: Tensor, dtypes: tuple[torch.dtype, ...], expected: str) -> None:
    if checks.require_beside(name, value, leader).dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}, expected {expected}")


def _blocks(names: tuple[str, str], codes: Tensor, scales: Tensor, leader: Tensor, axis: int) -> None:
    _typed(names[0], codes, leader, (torch.uint8,), "uint8 or float4_e2m1fn_x2")
    _typed(names[1], scales, leader, _SCALE_DTYPES, "float8_e4m3fn, or its bytes as uint8")
    if codes.dim() == 0 or codes.shape[axis] % BLOCK_BYTES:
        raise ValueError(f"{names[0]} has shape {tuple(codes.shape)}, expected K/2 bytes with K a multiple of {BLOCK}")
    expected = list(codes.shape)
    expected[axis] //= BLOCK_BYTES
    checks.shape(names[1], scales, tuple(expected), f"one scale for each {BLOCK} values")


def _global_scale(value: Tensor, leader: Tensor, rows: tuple[int, ...]) -> None:
    _typed("global_scale", value, leader, (torch.float32,), "float32")
    if value.numel() != 1 and value.shape != rows and value.shape != (*rows, 1):
        raise ValueError(f"global_scale has shape {tuple(value.shape)}, expected one value or one for each row, {rows}")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError("global_scale requires a gradient, and 4-bit weights are frozen; detach it")


def packed(codes: Tensor, scales: Tensor, global_scale: Tensor, leader: Tensor) -> None:
    _blocks(("codes", "scales"), codes, scales, leader, -1)
    _global_scale(global_scale, leader, tuple(codes.shape[:-1]))


def linear(call: LinearCall) -> None:
    checks.rows_of("x", call.x, "K")
    checks.require_beside("weight", call.codes, call.x)
    packed(call.codes, call.scales, call.global_scale, call.x)
    width = 2 * call.codes.shape[-1]
    if call.codes.dim() != 2:
        raise ValueError(f"weight has shape {(*call.codes.shape[:-1], width)}, expected (N, K)")
    checks.shape("x", call.x, (*call.x.shape[:-1], width), "(..., K)")
    checks.optional("bias", call.bias, call.x, (call.codes.shape[0],), "(N,)")


def gemv(call: GemvCall) -> None:
    a, b = checks.require_tensor("a", call.a), checks.require_tensor("b", call.b)
    if a.dim() != 3:
        raise ValueError(f"a has shape {tuple(a.shape)}, expected (M, K/2, L)")
    if b.dim() != 3 or b.shape[0] == 0 or b.shape[1:] != a.shape[1:]:
        raise ValueError(f"b has shape {tuple(b.shape)}, expected (1 or more, K/2, L) with {tuple(a.shape[1:])} like a")
    _blocks(("a", "sfa"), a, call.sfa, a, 1)
    _blocks(("b", "sfb"), b, call.sfb, a, 1)
    if call.out is not None:
        _typed("out", call.out, a, (torch.float16,), "float16")
        checks.shape("out", call.out, (a.shape[0], 1, a.shape[2]), "(M, 1, L)")
        if checks.writable("out", call.out).requires_grad and torch.is_grad_enabled():
            raise ValueError("out requires a gradient, and gemv has none")


def quantize(call: QuantizeCall | RotateCall) -> None:
    checks.rows_of("w", call.w, "K")
    if call.w.shape[-1] % BLOCK:
        raise ValueError(f"w has shape {tuple(call.w.shape)}, expected a last axis that is a multiple of {BLOCK}")
    if call.global_scale is not None:
        _global_scale(call.global_scale, call.w, tuple(call.w.shape[:-1]))


def rotate(call: RotateCall) -> None:
    quantize(call)
    hadamard_checks.blocks("rotation", call.rotation, "w", call.w.shape[-1])
    if call.signs is not None:
        hadamard_checks.signs(call.signs, call.w, call.rotation)


def dequantize(call: DequantizeCall) -> None:
    packed(call.codes, call.scales, call.global_scale, call.codes)
    checks.float_dtype("dtype", call.dtype)
