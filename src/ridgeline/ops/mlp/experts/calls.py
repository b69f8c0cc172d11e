"""The operation's arguments, and the layout of its result."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ridgeline.ops.mlp.calls import Matrix


class ExpertsCall(NamedTuple):
    x: Tensor  # (tokens, hidden)
    indices: Tensor  # (tokens, top_k)
    weights: Tensor
    residual: Tensor | None
    activation: int
    up_codes: Tensor  # each matrix is (experts, outputs, inputs)
    up_scales: Tensor
    up_global_scale: Tensor
    down_codes: Tensor
    down_scales: Tensor
    down_global_scale: Tensor
    gate_codes: Tensor | None
    gate_scales: Tensor | None
    gate_global_scale: Tensor | None


PARTS = ("codes", "scales", "global_scale")


def first_layers(call: ExpertsCall) -> tuple[str, ...]:
    return ("up",) if call.gate_codes is None else ("gate", "up")


def matrix(call: ExpertsCall, layer: str) -> Matrix:
    parts: Any = [getattr(call, f"{layer}_{part}") for part in PARTS]
    return Matrix(*parts)


def scale_of_rows(global_scale: Tensor, codes: Tensor) -> Tensor:
    """View a global scale as `(experts, outputs)`."""
    if global_scale.numel() == 1:
        return global_scale.view(()).expand(codes.shape[:2])
    return global_scale if global_scale.dim() == 2 else global_scale[..., 0]


def results(call: ExpertsCall) -> dict[str, Tensor]:
    return {"y": call.x.new_empty((call.x.shape[0], call.down_codes.shape[1]))}
