"""A linear recurrence over shards, without a chain.

Each rank first sums up its shard: the state that it would leave if none entered, and the time over which one that
enters decays. From the aggregates of the ranks before it, a rank has its initial state. Backward it is the same in
reverse, and gives the gradient of its final state. With those two, the operation's own passes are exact.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.distributed.ranks import Ranks
from ridgeline.runtime.dispatch import needs_gradients
from ridgeline.runtime.rates import finite_rates


class Recurrence(NamedTuple):
    """Aggregates are (segments, ..., size + 1): the states of a shard's segments, with their times last."""

    run: Callable[[Any], list[Tensor]]
    aggregates: Callable[[Any], Tensor]
    reverse_aggregates: Callable[[Any, Tensor], Tensor]  # of a call and its output's gradient
    rates: Callable[[Any], Tensor]  # a state decays by exp(rate * time)


def _joined(aggregates: Tensor, rates: Tensor, reverse: bool) -> Tensor:
    """Return the one aggregate of consecutive ones."""
    if aggregates.shape[0] == 1:
        return aggregates[0]
    nearest_first = aggregates if reverse else aggregates.flip(0)
    times = pad(nearest_first[..., -1:], (*(0, 0) * (aggregates.dim() - 1), 1, 0)).cumsum(0)
    return torch.cat([(nearest_first[..., :-1] * (rates * times[:-1]).exp()).sum(0), times[-1]], -1)


def _entering(aggregates: Tensor, rates: Tensor, given: Tensor | None, ranks: Ranks, reverse: bool) -> Tensor:
    """Return what the other ranks hand to this one. `given` enters its shard from outside."""
    rates = finite_rates(rates)
    own = _joined(aggregates, rates, reverse)
    if given is not None:
        own = own + pad(given * (rates * own[..., -1:]).exp(), (0, 1))
    gathered = ranks.gather(own)
    return _joined(gathered[ranks.rank + 1 :] if reverse else gathered[: ranks.rank], rates, reverse)[..., :-1]


class _Handover(torch.autograd.Function):
    """Passes the output and the final state on. Backward, it adds what later ranks make of that state."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, final: Tensor, initial: Tensor | None, setting: Any, *tensors: Any) -> Any:
        ctx.setting = setting
        ctx.save_for_backward(initial, *tensors)
        return y.detach(), final.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("ridgeline.distributed has no second derivatives")
        (recurrence, ranks, constants), (initial, *tensors) = ctx.setting, ctx.saved_tensors
        call = type(constants)(*[c if t is None else t for c, t in zip(constants, tensors, strict=True)])
        later = _entering(recurrence.reverse_aggregates(call, dy), recurrence.rates(call), dfinal, ranks, True)
        # The first rank's own pass gives all of the initial state's gradient.
        return dy, dfinal + later, None if initial is None else torch.zeros_like(initial), None, *[None] * len(tensors)


def run(recurrence: Recurrence, call: Any, ranks: Ranks) -> list[Tensor]:
    """Run a checked call whose `state` is that before the first rank's shard. Returns the output and all states."""
    initial, bare = call.state, call._replace(state=None, want_state=False)
    with torch.no_grad():
        given = initial if ranks.rank == 0 else None
        entering = _entering(recurrence.aggregates(bare), recurrence.rates(bare), given, ranks, False)
    trains = needs_gradients(call)
    results = recurrence.run(
        call._replace(state=entering if ranks.rank else initial, want_state=call.want_state or trains)
    )
    if not trains:
        return results
    constants = type(bare)(*[None if isinstance(a, Tensor) else a for a in bare])
    tensors = [a.detach() if isinstance(a, Tensor) else None for a in bare]
    y, final = _Handover.apply(results[0], results[-1], initial, (recurrence, ranks, constants), *tensors)
    return [y, *results[1:-1], final]
