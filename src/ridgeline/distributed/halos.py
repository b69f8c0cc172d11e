"""A finite filter's history: the last steps before a shard, from as many ranks as it takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ridgeline.distributed.ranks import Ranks


class _Tail(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, steps: int) -> tuple[Tensor, Tensor]:
        ctx.place = (axis, x.shape[axis] - steps, steps)
        return x.detach(), x.narrow(*ctx.place).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dx: Tensor, dtail: Tensor) -> tuple[Tensor, None, None]:
        dx.narrow(*ctx.place).add_(dtail)
        return dx, None, None


def with_tail(x: Tensor, axis: int, steps: int) -> tuple[Tensor, Tensor]:
    """Return `x`, for one operation to read, and up to `steps` of its last steps.

    A slice's gradient would be as large as `x`. This one is added in place, into the gradient that operation has made.
    """
    steps = min(steps, x.shape[axis])
    if torch.compiler.is_compiling() or not x.requires_grad:
        return x, x.narrow(axis, x.shape[axis] - steps, steps)
    return _Tail.apply(x, axis, steps)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.gather(own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("ridgeline.distributed has no second derivatives")
        return ctx.ranks.add_up(gradient), None


def history(tail: Tensor, steps: int, initial: Tensor | None, ranks: Ranks) -> Tensor | None:
    """Return the (batch, channels, steps) state before this rank's shard.

    Args:
        tail: The shard's last `steps` steps, or all of a shorter one.
        initial: The state before the first rank's.
    """
    batch, channels, own_steps = tail.shape
    if steps == 0:
        return initial
    # A row is a step. A last column marks those that exist, so that no lengths need to reach the host.
    rows = pad(tail.permute(2, 0, 1).reshape(own_steps, batch * channels), (0, 1), value=1)
    rows = rows if own_steps == steps else pad(rows, (0, 0, steps - own_steps, 0))
    earlier = _Gather.apply(rows, ranks)[: ranks.rank].flatten(0, 1)
    if initial is not None:
        earlier = torch.cat([pad(initial.permute(2, 0, 1).flatten(1).to(rows.dtype), (0, 1), value=1), earlier])
    elif ranks.rank == 0:
        earlier = pad(earlier, (0, 0, steps, 0))
    if earlier.shape[0] > steps:  # the steps that do not exist are zeros, and go to the front
        earlier = earlier.index_select(0, earlier[:, -1].detach().argsort(stable=True)[-steps:])
    return earlier[:, :-1].unflatten(1, (batch, channels)).permute(1, 2, 0)
