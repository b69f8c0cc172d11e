"""What lies between a Mamba-2 mixer's two projections. Ridgeline's mixer, transformers' and `compat` all run this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from ridgeline.nn.mamba import MambaState, masked
from ridgeline.ops.mamba.api import causal_conv1d, causal_conv1d_step
from ridgeline.ops.norm.api import gated_rms_norm
from ridgeline.ops.ssd.api import ssd, ssd_step


@dataclass
class GatedNorm:
    weight: Tensor
    eps: float
    group_size: int | None
    norm_before_gate: bool

    def __call__(self, x: Tensor, z: Tensor) -> Tensor:
        return gated_rms_norm(
            x, z, self.weight, self.eps, group_size=self.group_size, norm_before_gate=self.norm_before_gate
        )


class Inner(NamedTuple):
    """A mixer's weights and sizes. Its projection is a gated MLP's two halves, if any, then z, x, B, C and dt."""

    conv_weight: Tensor
    conv_bias: Tensor | None
    dt_bias: Tensor
    A: Tensor
    D: Tensor
    head_size: int
    groups: int
    dt_limit: tuple[float, float] | None
    norm: Callable[[Tensor, Tensor], Tensor] | None  # without one, the output is only gated
    activation: str | None = "silu"

    def width(self) -> int:  # PyTorch 2.7 cannot compile a named tuple's property
        return self.A.shape[0] * self.head_size

    def split(self, projected: Tensor) -> list[Tensor]:
        """Return the MLP's part, z, the convolution's input and dt."""
        sizes = [self.width(), self.conv_weight.shape[0], self.A.shape[0]]
        return list(projected.split([projected.shape[-1] - sum(sizes), *sizes], -1))

    def scan_inputs(self, convolved: Tensor) -> list[Tensor]:
        """Return x, B and C."""
        side = (convolved.shape[-1] - self.width()) // 2
        x, *sides = convolved.split([self.width(), side, side], -1)
        return [self.by_heads(x), *(each.unflatten(-1, (self.groups, side // self.groups)) for each in sides)]

    def by_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.A.shape[0], self.head_size))

    def scan(self, function: Any, convolved: Tensor, dt: Tensor, z: Tensor | None = None, **options: Any) -> Any:
        """`function` is `ssd`, its step, or another with their arguments."""
        (x, B, C), z = self.scan_inputs(convolved), None if z is None else self.by_heads(z)
        return function(x, dt, self.A, B, C, self.D, z, self.dt_bias, True, dt_limit=self.dt_limit, **options)

    def gated(self, y: Tensor, z: Tensor) -> Tensor:
        return y.flatten(-2) * silu(z) if self.norm is None else self.norm(y.flatten(-2), z).to(z.dtype).view(z.shape)


def _beside_mlp(y: Tensor, mlp: Tensor) -> Tensor:
    if mlp.shape[-1] == 0:
        return y
    gate, up = mlp.chunk(2, -1)
    return torch.cat([silu(gate) * up, y], -1)


def sequence(
    inner: Inner,
    projected: Tensor,
    state: tuple[Any, Any] = (None, None),
    want_state: bool = False,
    padding_mask: Tensor | None = None,
    functions: tuple[Any, Any] = (causal_conv1d, ssd),
    **keywords: Any,
) -> tuple[Tensor, MambaState | None]:
    """Return the output projection's input, and the final state if it is wanted. Both `functions` get `keywords`."""
    (mlp, z, x, dt), options = inner.split(projected), {"return_final_state": want_state, **keywords}
    filtering = inner.conv_weight, inner.conv_bias, inner.activation
    x = functions[0](masked(x, padding_mask).mT, *filtering, initial_state=state[0], **options)
    x, conv = x if want_state else (x, state[0])
    y = inner.scan(functions[1], masked(x.mT, padding_mask), dt, initial_state=state[1], **options)
    y, final = (y[0], MambaState(conv, y[1])) if want_state else (y, None)
    return _beside_mlp(inner.gated(y, z), mlp), final


def step(inner: Inner, projected: Tensor, conv: Tensor, scan: Tensor) -> Tensor:
    """The same for a (batch, width) token. It updates both states in place."""
    mlp, z, x, dt = inner.split(projected)
    x = causal_conv1d_step(x, inner.conv_weight, inner.conv_bias, inner.activation, state=conv)
    y = inner.scan(ssd_step, x, dt, z if inner.norm is None else None, state=scan).flatten(1)
    # A module sees three axes in a step too, as its hooks expect.
    return _beside_mlp(y if inner.norm is None else inner.gated(inner.by_heads(y)[:, None], z[:, None])[:, 0], mlp)
