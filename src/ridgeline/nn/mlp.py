"""A gated MLP with Llama's parameter names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.nn import adapters, layers, pairs
from ridgeline.ops.mlp import api, checks, portable
from ridgeline.runtime.checks import integer


class GatedMLP(nn.Module):
    """`down_proj(act(gate_proj(x)) * up_proj(x))` through `gated_mlp`, which also describes the options.

    The three layers are `nn.Linear`, and may be quantised to `NVFP4Linear` or have peft's LoRA. While one of them has
    another adapter or a hook, they are called one by one instead. Gate and up weights share an allocation, after `to`
    and copies too.

    Args:
        hidden_size: Width of the input and the output.
        intermediate_size: Width of gate and up.
        bias: Whether the three layers have biases.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str = "silu",
        *,
        bias: bool = False,
        recompute: bool = False,
        chunk_rows: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size, 1)
        self.intermediate_size = integer("intermediate_size", intermediate_size, 1)
        checks.activation_code(activation)
        self.activation, self.recompute = activation, recompute
        self.chunk_rows = None if chunk_rows is None else integer("chunk_rows", chunk_rows, 1)
        self.gate_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias, device, dtype)
        pairs.join(self.gate_proj, self.up_proj)

    def reset_parameters(self) -> None:
        """Give the three layers PyTorch's initial values."""
        for layer in (self.gate_proj, self.up_proj, self.down_proj):
            layer.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        """Map `(..., hidden_size)` to the same shape."""
        code = checks.activation_code(self.activation)
        own = self.gate_proj, self.up_proj, self.down_proj
        found = layers.matrices(*own)
        if found is None:
            if self.chunk_rows is None and (y := adapters.mlp(x, own, self.activation, self.recompute)) is not None:
                return y
            return self.down_proj(portable.FUNCTIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))
        gate, up, down = found
        return api.run(x, gate, up, down, code, self.recompute, self.chunk_rows)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}" + (", recompute=True" if self.recompute else "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> GatedMLP:
        super()._apply(fn, recurse)
        pairs.join(self.gate_proj, self.up_proj)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if all(hasattr(layer, "_parameters") for layer in self.children()):  # a cycle may leave them unfinished
            pairs.join(self.gate_proj, self.up_proj)
