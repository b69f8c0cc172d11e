"""The family's functions. Only `gated_mlp` is public: the others serve Ridgeline's modules and decoding steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.mlp import calls, checks, low_rank, steps
from ridgeline.ops.mlp.calls import DownCall, GemvCall, Matrix, MLPCall
from ridgeline.ops.mlp.kernels import fused_gemv as gemv_kernel
from ridgeline.ops.mlp.low_rank import LowRank
from ridgeline.ops.mlp.operations import GEMV, LINEAR, MLP
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor
from ridgeline.runtime import device as devices
from ridgeline.runtime.checks import integer
from ridgeline.runtime.dispatch import autocast, autocast_weight, needs_gradients, unchecked
from ridgeline.runtime.layouts import as_rows, flat_rows

_ADDED_ROWS = 2**14  # whose intermediate activations exist at once


def gated_mlp(
    x: Tensor,
    w_gate: Tensor | NVFP4Tensor,
    w_up: Tensor | NVFP4Tensor,
    w_down: Tensor | NVFP4Tensor,
    activation: str = "silu",
    *,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    recompute: bool = False,
    chunk_rows: int | None = None,
) -> Tensor:
    """Return `(act(x @ w_gate.T + b_gate) * (x @ w_up.T + b_up)) @ w_down.T + b_down`.

    Each weight has the dtype of `x`, or is a frozen `NVFP4Tensor`. Biases may be float32 beside 16-bit input.

    Args:
        x: `(..., hidden)`.
        w_gate: `(intermediate, hidden)`.
        w_up: `(intermediate, hidden)`.
        w_down: `(outputs, intermediate)`.
        activation: `"silu"`, `"gelu"` (exact), `"gelu_tanh"`, `"relu2"` or `"identity"`.
        b_gate: `(intermediate,)`.
        b_up: `(intermediate,)`.
        b_down: `(outputs,)`.
        recompute: Save no intermediate activations for the backward pass, which recomputes them chunk by chunk.
        chunk_rows: The most rows whose intermediate activations exist at once, without gradients or with `recompute`.
            By default it depends on the shape.
    """
    matrices = (as_matrix(w_gate, b_gate), as_matrix(w_up, b_up), as_matrix(w_down, b_down))
    return run(x, *matrices, checks.activation_code(activation), recompute, chunk_rows)


def as_matrix(weight: Tensor | NVFP4Tensor, bias: Tensor | None) -> Matrix:
    if isinstance(weight, NVFP4Tensor):
        return Matrix(weight.codes, weight.scales, weight.global_scale, bias)
    return Matrix(autocast_weight(weight), None, None, bias)


def run(
    x: Tensor, gate: Matrix, up: Matrix, down: Matrix, activation: int, recompute: bool, chunk_rows: int | None = None
) -> Tensor:
    most_rows = 0 if chunk_rows is None else integer("chunk_rows", chunk_rows, 1)
    fields = (autocast(x), activation, *gate, *up, *down, most_rows)
    # Halves let the backward pass free one early. A compiled one cannot, and would only compile again for them.
    parts = 0 if recompute or not needs_gradients(fields) else 1 if torch.compiler.is_compiling() else 2
    return MLP(MLPCall(*fields, parts), checks.mlp)[0]


def has_gemv_kernel(call: GemvCall) -> bool:
    """Whether `fused_gemv` would take one launch. If not, a norm and a GEMM of their own are faster."""
    return devices.why_no_kernels(call.x.device) is None and gemv_kernel.route_of(call) is not None


def fused_gemv(call: GemvCall) -> Tensor:
    """It reads the weights early, so the kernel just before it must not have written them."""
    return GEMV(call, checks.gemv)[0]


def fused_gemv_and_normed(call: GemvCall) -> list[Tensor]:
    """Like `fused_gemv`, and return the norm's result too."""
    return GEMV(call._replace(want_normed=True), checks.gemv)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    """For a step with too many rows for `fused_gemv`. It too reads the weights early."""
    return LINEAR(DownCall(x, *matrix), checks.linear)[0]


def halves(matrix: Matrix) -> list[Matrix]:
    """Divide a layer's outputs. What it has only one of goes to both."""
    parts: Any = [(part, part) if part is None or part.numel() == 1 else part.chunk(2) for part in matrix]
    return [Matrix(*[part[i] for part in parts]) for i in range(2)]


def add_to(total: Tensor, x: Tensor, gate: Matrix, up: Matrix, down: Matrix, activation: int) -> Tensor:
    """Add an MLP's result to a contiguous `total` in the last GEMM's epilogue. `down` is dense, without a bias."""
    call = MLPCall(x, activation, *gate, *up, *down, 0, 0)
    checks.mlp(call)
    for rows, own in zip(flat_rows(x).split(_ADDED_ROWS), as_rows(total).split(_ADDED_ROWS), strict=True):
        own.addmm_(steps.GATE_UP(calls.gate_up_call(call, rows, False), unchecked)[0], down.weight.T)
    return total


def with_adapters(
    x: Tensor, matrices: Sequence[Matrix], adapters: Sequence[LowRank], activation: int, recompute: bool
) -> Tensor:
    """Run gate, up and down, which are frozen, each with its adapter."""
    checks.mlp(MLPCall._make([x, activation, *(part for matrix in matrices for part in matrix), 0, 0]))
    return low_rank.mlp(x, matrices, adapters, activation, recompute)
