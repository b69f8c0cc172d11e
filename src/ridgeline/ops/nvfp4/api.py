"""The family's public functions on tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ridgeline.ops.hadamard.checks import as_size
from ridgeline.ops.nvfp4 import checks
from ridgeline.ops.nvfp4.calls import GemvCall, LinearCall, QuantizeCall, RotateCall
from ridgeline.ops.nvfp4.operations import GEMV, LINEAR, QUANTIZE, ROTATE
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor, as_bytes, as_global_scale, require_packed
from ridgeline.runtime.checks import require_tensor
from ridgeline.runtime.dispatch import autocast


def quantize(
    w: Tensor,
    *,
    search: bool = False,
    global_scale: Tensor | float | None = None,
    rotation: int | None = None,
    signs: Tensor | None = None,
) -> NVFP4Tensor:
    """Round `w`, `(..., K)` with K a multiple of 16, to NVFP4. The result is detached from autograd.

    A NaN or an infinity is not looked for, which would synchronise. It makes the whole result NaN, or only its block
    if `global_scale` is given.

    Args:
        search: Try nine scales for each block and keep the one with the least squared error. Otherwise a block's
            scale is the nearest to its largest magnitude over 6.
        global_scale: A positive multiplier to use, one value or one for each row. This saves a pass over `w`, and
            values beyond 2688 times it saturate. By default it is `max|w| / 2688`, or `max|w| / 1536` with `search`.
        rotation: Quantise `hadamard(w.float(), block_size=rotation, signs=signs)` instead. For 16, 32, 64 and 128
            that takes no further pass. The result does not record it: rotate the other factor of a GEMM alike.
        signs: For the rotation, `(rotation,)`. With `(K,)` it takes a pass of its own.
    """
    w = require_tensor("w", w).detach()
    if isinstance(global_scale, (int, float)) and not 0 < global_scale < math.inf:
        raise ValueError(f"global_scale is {global_scale}, expected a positive, finite number")
    given = as_global_scale(global_scale, w.device)
    rotation = as_size("rotation", rotation)
    if rotation is not None:
        call = RotateCall(w, given, bool(search), rotation, signs)
        codes, scales, *found = ROTATE(call, checks.rotate)
    elif signs is not None:
        raise ValueError("signs belong to a rotation, and rotation is None; pass its size")
    else:
        codes, scales, *found = QUANTIZE(QuantizeCall(w, given, bool(search)), checks.quantize)
    return NVFP4Tensor._of_results(codes, scales, found[0] if given is None else given)


def dequantize(weight: NVFP4Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `weight.dequantize(dtype)`."""
    return require_packed("weight", weight).dequantize(dtype)


def linear(x: Tensor, weight: NVFP4Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, `(..., N)` in the dtype of `x`. It has gradients for `x` and `bias`.

    Args:
        x: `(..., K)`. The activations are not quantised.
        weight: `(N, K)`.
        bias: `(N,)`.
    """
    require_packed("weight", weight)
    return LINEAR(LinearCall(autocast(x), weight.codes, weight.scales, weight.global_scale, bias), checks.linear)[0]


def gemv(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply each of L 4-bit matrices by a 4-bit vector of its own, and return float16 `(M, 1, L)`.

    The layout is that of GPU MODE's `nvfp4_gemv`. Operands whose K axis is not contiguous are copied first.

    Args:
        a: Codes `(M, K/2, L)`, as uint8 or `float4_e2m1fn_x2`.
        b: Codes `(rows, K/2, L)`, of which only row 0 counts.
        sfa: Row-major block scales `(M, K/16, L)`.
        sfb: Block scales `(rows, K/16, L)`.
        out: Receives the result, and is returned.
    """
    call = GemvCall(as_bytes(a), as_bytes(b), sfa, sfb, out)
    if out is None:
        return GEMV(call, checks.gemv)[0]
    GEMV(call, checks.gemv, ("out",))
    return out
