"""The Hadamard transform as a module."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from ridgeline.ops.hadamard import api, checks
from ridgeline.runtime.checks import integer, rows_of, shape


class Hadamard(nn.Module):
    """`hadamard` along the last axis, which also describes the options. It has no parameters.

    Args:
        width: Of the last axis. Without it, any width that the transform takes will do.
        random_signs: Flip each input by a fixed random sign, kept in the int8 buffer `signs`. This needs `width`.
        seed: Gives the same signs on every device. By default they come from PyTorch's generator for the CPU.
    """

    signs: Tensor | None

    def __init__(
        self,
        width: int | None = None,
        scale: float | None = None,
        *,
        block_size: int | None = None,
        inverse: bool = False,
        random_signs: bool = False,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.width, self.block_size = checks.as_size("width", width), checks.as_size("block_size", block_size)
        self.scale, self.inverse = checks.as_scale(scale), bool(inverse)
        self.seed = None if seed is None else integer("seed", seed, 0)
        checks.blocks("block_size", self.block_size, "the module", self.width or 0)
        checks.finite_scale(self.scale)
        if random_signs and self.width is None:
            raise ValueError("random_signs needs width, which is None")
        if seed is not None and not random_signs:
            raise ValueError("seed has no use without random_signs=True")
        signs = torch.empty(self.width or 0, dtype=torch.int8, device=device) if random_signs else None
        self.register_buffer("signs", signs)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the signs again."""
        if self.signs is not None:
            generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)
            self.signs.copy_(2 * torch.randint(2, self.signs.shape, generator=generator, device="cpu") - 1)

    def forward(self, x: Tensor) -> Tensor:
        """Transform the last axis of `x`."""
        if self.width is not None:
            rows_of("x", x, "width")
            shape("x", x, (*x.shape[:-1], self.width), "(..., width)")
        return api.hadamard(x, self.scale, block_size=self.block_size, inverse=self.inverse, signs=self.signs)

    def transposed(self) -> Hadamard:
        """Return a copy that applies the transpose. With the default scale it undoes this module."""
        other = copy.deepcopy(self)
        other.inverse = not self.inverse
        return other

    def extra_repr(self) -> str:
        options = {name: getattr(self, name) for name in ("width", "scale", "block_size", "inverse")}
        options["random_signs"] = self.signs is not None
        return ", ".join(
            f"{name}={value}" for name, value in options.items() if value is not None and value is not False
        )
