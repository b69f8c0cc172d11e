"""The public function, which `ridgeline.nvfp4` exports."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ridgeline.ops.mlp.checks import activation_code
from ridgeline.ops.mlp.experts import checks
from ridgeline.ops.mlp.experts.calls import ExpertsCall
from ridgeline.ops.mlp.experts.operations import EXPERTS
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor, require_packed
from ridgeline.runtime.dispatch import autocast


def _parts(name: str, weight: NVFP4Tensor) -> tuple[Any, Any, Any]:
    return require_packed(name, weight).codes, weight.scales, weight.global_scale


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    w_gate: NVFP4Tensor | None,
    w_up: NVFP4Tensor,
    w_down: NVFP4Tensor,
    activation: str = "silu",
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """Return each token's weighted sum of its experts, as `(tokens, outputs)`. It has gradients for `x` and `weights`.

    Expert e gives `(act(x @ w_gate[e].T) * (x @ w_up[e].T)) @ w_down[e].T`, or without a gate
    `act(x @ w_up[e].T) @ w_down[e].T`. The routing is never read on the host.

    Args:
        x: `(tokens, hidden)`.
        indices: Each token's experts, int32 or int64 `(tokens, top_k)`. An index that names no expert adds nothing.
        weights: `(tokens, top_k)`.
        w_gate: `(experts, intermediate, hidden)`, or None.
        w_up: `(experts, intermediate, hidden)`.
        w_down: `(experts, outputs, intermediate)`.
        activation: As for `gated_mlp`.
        residual: `(tokens, outputs)`, which is added.
    """
    gate = (None, None, None) if w_gate is None else _parts("w_gate", w_gate)
    matrices = (*_parts("w_up", w_up), *_parts("w_down", w_down), *gate)
    return run(ExpertsCall(autocast(x), indices, weights, residual, activation_code(activation), *matrices))


def run(call: ExpertsCall) -> Tensor:
    return EXPERTS(call, checks.experts)[0]
