"""The operations that carry a state from shard to shard."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ridgeline.distributed.states import Recurrence
from ridgeline.ops.hyena import calls
from ridgeline.ops.hyena import operations as hyena
from ridgeline.ops.mamba import operations as mamba
from ridgeline.ops.mamba.calls import ScanBackwardCall
from ridgeline.ops.ssd import operations as ssd
from ridgeline.ops.ssd.portable import step_sizes
from ridgeline.runtime.dispatch import Operation, unchecked
from ridgeline.runtime.layouts import working_dtype


def _modal(operation: Operation, forward: Operation, reverse: Operation) -> Recurrence:
    def timed(call: Any, state: Tensor) -> Tensor:
        return pad(state, (0, 1), value=calls.extents(call)[1])[None]

    def reverse_aggregates(call: Any, dy: Tensor) -> Tensor:
        from_zero = call._replace(state=calls.aggregate(call)[0].zero_())
        return timed(call, reverse(reverse.call_type(*from_zero, dy), unchecked)[0])

    def rates(call: Any) -> Tensor:
        groups, modes = call.log_poles.shape
        channels = calls.extents(call)[0]
        per_channel = call.log_poles.to(working_dtype(call[0]))[:, None].expand(
            groups, channels // max(groups, 1), modes
        )
        return per_channel.flatten(0, 1)

    return Recurrence(
        partial(operation, check=unchecked),
        lambda call: timed(call, forward(call, unchecked)[0]),
        reverse_aggregates,
        rates,
    )


def _ssd_aggregates(call: Any, dy: Tensor | None = None) -> Tensor:
    state = ssd.AGGREGATE(ssd.AGGREGATE.call_type(*call, dy), unchecked)[0]
    times = step_sizes(call, state.dtype).sum(1)[..., None, None]
    return torch.cat([state, times.expand(*state.shape[:-1], 1)], -1)[None]


MODAL_FILTER = _modal(hyena.FILTER, *hyena.FILTER_AGGREGATES)
MODAL_BLOCK = _modal(hyena.BLOCK, *hyena.BLOCK_AGGREGATES)
SCAN = Recurrence(
    partial(mamba.SCAN, check=unchecked),
    lambda call: mamba.SCAN_AGGREGATES(call, unchecked)[0].movedim(1, 0),
    lambda call, dy: mamba.SCAN_REVERSE_AGGREGATES(ScanBackwardCall(*call, dy), unchecked)[0].movedim(1, 0),
    lambda call: call.A.to(working_dtype(call.u)),
)
SSD = Recurrence(
    partial(ssd.SSD, check=unchecked),
    _ssd_aggregates,
    _ssd_aggregates,
    lambda call: call.A.to(working_dtype(call.x))[:, None, None],
)
