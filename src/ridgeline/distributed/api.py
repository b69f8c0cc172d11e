"""The stateful operations on one rank's shard of a sequence.

They take the arguments of their namesakes, but no `cu_seqlens`, and:
    group: A process group, a `DeviceMesh` of one dimension, or None for all ranks.
    initial_state: The state before the whole sequence, the same on every rank.
    return_final_state: Also return the state after this rank's shard. The last rank's is that of the whole sequence.

The gradients of weights and of `initial_state` are each rank's part: their sum over the ranks is the whole.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ridgeline.distributed import halos, recurrences, states
from ridgeline.distributed.ranks import Ranks, ranks_of
from ridgeline.ops.hyena import checks as hyena_checks
from ridgeline.ops.hyena.calls import BlockCall, FilterCall
from ridgeline.ops.hyena.operations import BLOCK, FILTER
from ridgeline.ops.mamba import checks as mamba_checks
from ridgeline.ops.mamba.api import scan_call
from ridgeline.ops.mamba.calls import ConvCall
from ridgeline.ops.mamba.operations import CONV
from ridgeline.ops.ssd import checks as ssd_checks
from ridgeline.ops.ssd.api import gated
from ridgeline.ops.ssd.calls import SsdCall
from ridgeline.runtime.checks import as_mask, require_tensor
from ridgeline.runtime.dispatch import autocast, unchecked


def _returned(results: list[Tensor], call: Any) -> Any:
    return tuple(results) if call.want_state else results[0]


def _last(x: Tensor, steps: int) -> Tensor:
    return x[..., x.shape[-1] - min(steps, x.shape[-1]) :]


def _unpadded(tail: Tensor, mask: Tensor | None) -> Tensor:
    return tail if mask is None else torch.where(_last(mask, tail.shape[2])[:, None], tail, 0)


def hyena_fir(
    x1: Tensor,
    x2: Tensor,
    v: Tensor,
    taps: Tensor,
    skip: Tensor | None = None,
    *,
    group: Any = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    padding_mask: Tensor | None = None,
) -> Any:
    """Run `ridgeline.hyena_fir` on a shard. Each rank sends its last K - 1 values of `x1 * v`."""
    x1, x2, v, mask = autocast(x1), autocast(x2), autocast(v), as_mask(padding_mask)
    call = FilterCall(x1, x2, v, taps, None, skip, initial_state, bool(return_final_state), mask=mask)
    hyena_checks.filter_sequence(call)
    ranks, steps = ranks_of(group), taps.shape[1] - 1
    (x1, x1_tail), (v, v_tail) = halos.with_tail(x1, 2, steps), halos.with_tail(v, 2, steps)
    state = halos.history(_unpadded(x1_tail, mask) * _unpadded(v_tail, mask), steps, initial_state, ranks)
    return _returned(FILTER(call._replace(x1=x1, v=v, state=state), unchecked), call)


def hyena_modal(
    x1: Tensor,
    x2: Tensor,
    v: Tensor,
    residues: Tensor,
    log_poles: Tensor,
    skip: Tensor | None = None,
    *,
    group: Any = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    padding_mask: Tensor | None = None,
) -> Any:
    """Run `ridgeline.hyena_modal` on a shard. Each rank sends one state."""
    streams, weights = (
        (autocast(x1), autocast(x2), autocast(v)),
        (residues, require_tensor("log_poles", log_poles), skip),
    )
    call = FilterCall(*streams, *weights, initial_state, bool(return_final_state), mask=as_mask(padding_mask))
    hyena_checks.filter_sequence(call)
    return _returned(states.run(recurrences.MODAL_FILTER, call, ranks_of(group)), call)


def block(call: BlockCall, ranks: Ranks) -> list[Tensor]:
    """Run a checked block on a shard. The inner filter's input depends on the short filter's halo, which goes first."""
    short_steps, steps = call.short_weight.shape[1] - 1, call.weights.shape[1] - 1 if call.log_poles is None else 0
    z, tail = halos.with_tail(call.z, 1, short_steps + steps)
    short_state = halos.history(_unpadded(_last(tail.mT, short_steps), call.mask), short_steps, call.short_state, ranks)
    call = call._replace(z=z, short_state=short_state)
    if call.log_poles is not None:
        return states.run(recurrences.MODAL_BLOCK, call, ranks)
    # Where the tail is not the whole shard, the wrong short state spoils only steps that are too old to count.
    mask = None if call.mask is None else _last(call.mask, tail.shape[1])
    own = BLOCK(call._replace(z=tail, state=None, want_state=True, mask=mask), unchecked)[-1]
    return BLOCK(call._replace(state=halos.history(_last(own, tail.shape[1]), steps, call.state, ranks)), unchecked)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    group: Any = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Any:
    """Run `ridgeline.causal_conv1d` on a shard. Each rank sends its last K - 1 inputs."""
    call = ConvCall(
        autocast(x), weight, bias, mamba_checks.is_silu(activation), initial_state, bool(return_final_state)
    )
    mamba_checks.conv_sequence(call)
    ranks, steps = ranks_of(group), weight.shape[1] - 1
    x, tail = halos.with_tail(call.x, 2, steps)
    return _returned(CONV(call._replace(x=x, state=halos.history(tail, steps, initial_state, ranks)), unchecked), call)


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    *,
    group: Any = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Any:
    """Run `ridgeline.selective_scan` on a shard. Each rank sends one state, and each channel's sum of steps."""
    call = scan_call(u, delta, A, B, C, D, z, delta_bias, bool(delta_softplus), initial_state, bool(return_final_state))
    mamba_checks.scan_sequence(call)
    return _returned(states.run(recurrences.SCAN, call, ranks_of(group)), call)


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    group: Any = None,
    dt_limit: tuple[float, float] | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Any:
    """Run `ridgeline.ssd` on a shard. Each rank sends one state, and each head's sum of steps."""

    def run(call: SsdCall) -> list[Tensor]:
        ssd_checks.sequence(call)
        return states.run(recurrences.SSD, call, ranks_of(group))

    options = bool(dt_softplus), *ssd_checks.limits(dt_limit), initial_state, bool(return_final_state), None
    return gated(run, SsdCall(autocast(x), dt, A, autocast(B), autocast(C), D, dt_bias, *options), z)
