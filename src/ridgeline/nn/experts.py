"""The experts of a mixture, with 4-bit weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ridgeline.nn.quantized import Quantized, change_class
from ridgeline.ops.mlp.checks import activation_code
from ridgeline.ops.mlp.experts import api
from ridgeline.ops.mlp.experts.calls import PARTS, ExpertsCall
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor, require_packed
from ridgeline.runtime.dispatch import autocast


class NVFP4Experts(Quantized):
    """[`nvfp4.experts`][ridgeline.nvfp4.experts] as a module, whose weights are frozen.

    For each of `gate` (unless it is None), `up` and `down` it has three buffers: `<layer>_codes`, `<layer>_scales` as
    bytes, and `<layer>_global_scale` with one value for each expert.
    """

    def __init__(self, gate: NVFP4Tensor | None, up: NVFP4Tensor, down: NVFP4Tensor, activation: str = "silu") -> None:
        super().__init__()
        self._hold(({} if gate is None else {"gate": gate}) | {"up": up, "down": down}, activation)

    def _hold(self, weights: Mapping[str, NVFP4Tensor], activation: str) -> None:
        activation_code(activation)
        self.activation = activation
        for layer, weight in weights.items():
            if len(shape := require_packed(layer, weight).shape) != 3:
                raise ValueError(f"{layer} has shape {tuple(shape)}, expected (experts, outputs, inputs)")
            scale = weight.global_scale
            scale = scale.view(1, 1).expand(shape[0], 1) if scale.numel() == 1 else scale.reshape(shape[:2])
            if scale.stride(1) and not scale.is_meta and (scale != scale[:, :1]).any():
                raise ValueError(f"{layer} has global scales that differ within an expert, expected one for each")
            for name, part in zip(PARTS, (weight.codes, weight.scales.view(torch.uint8), scale[:, 0]), strict=True):
                self.register_buffer(f"{layer}_{name}", part.contiguous())

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of its matrices."""
        return ("gate", "up", "down") if "gate_codes" in self._buffers else ("up", "down")

    def _parts(self, layer: str) -> list[Any]:
        codes, scales, global_scale = (getattr(self, f"{layer}_{part}") for part in PARTS)
        return [codes, scales, global_scale[:, None].expand(codes.shape[:2])]

    def matrix(self, layer: str) -> NVFP4Tensor:
        """Return one of `layers` as `(experts, outputs, inputs)`. It shares the buffers' memory."""
        return NVFP4Tensor(*self._parts(layer))

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Map `(tokens, hidden)` to `(tokens, outputs)`. The routing is `(tokens, top_k)`."""
        gate = self._parts("gate") if "gate_codes" in self._buffers else [None] * len(PARTS)
        routed = autocast(hidden_states), top_k_index, top_k_weights, residual, activation_code(self.activation)
        return api.run(ExpertsCall(*routed, *self._parts("up"), *self._parts("down"), *gate))

    def extra_repr(self) -> str:
        count, width, half_hidden = self.get_buffer("up_codes").shape
        return f"experts={count}, hidden={2 * half_hidden}, intermediate={width}, activation={self.activation!r}"


class PreroutedExperts(NVFP4Experts):
    """As Llama 4 calls its experts: with a copy of all tokens for each, which is zero where it was not chosen."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(*as_routed(hidden_states, len(self.get_buffer("up_codes"))))


def as_routed(copies: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows and their routing. A row of zeros gives zeros, so it needs no expert."""
    rows = copies.reshape(-1, copies.shape[-1])
    owners = torch.arange(count, device=rows.device)[:, None].expand(count, len(rows) // count).reshape(-1, 1)
    return rows, torch.where(rows.any(1, keepdim=True), owners, -1), rows.new_ones(len(rows), 1)


def convert(module: Any, kind: type[NVFP4Experts], weights: Mapping[str, NVFP4Tensor], activation: str) -> None:
    """Turn a module of dense, stacked experts into that kind in place. It remembers its class."""
    module.dense_class, module.dense_dtype = type(module), next(module.parameters()).dtype
    module._parameters.clear()
    change_class(module, kind)
    module._hold(weights, activation)
