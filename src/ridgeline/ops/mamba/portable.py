"""The Mamba operations in differentiable PyTorch, for any device.

The scan takes time in blocks whose states fit the caches. Inside a block, time is the first axis and channels the
last, so that every broadcast runs along a long contiguous axis. Its backward pass differentiates one interval at a
time, from that interval's checkpoint, so no more than one interval's states ever exist.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, silu, softplus

from ridgeline.ops.mamba import calls
from ridgeline.ops.mamba.calls import ConvCall, ScanCall
from ridgeline.runtime import autograd
from ridgeline.runtime.convolution import suits_conv2d
from ridgeline.runtime.dispatch import needs_gradients
from ridgeline.runtime.layouts import is_channel_last, working_dtype
from ridgeline.runtime.packing import Packing
from ridgeline.runtime.rates import finite_rates
from ridgeline.runtime.torch_private import is_transformed

_CPU_BLOCK = 2**18  # states; about what the caches hold
_GPU_BLOCK = 2**24  # large enough to hide the launches
_LINEAR_SOFTPLUS = 40  # from here on, softplus(x) is x even in float64


def _has_time(name: str, value: Any) -> bool:
    return name in ("u", "delta", "z", "B", "C") and value is not None and value.dim() > 2


def _split(call: ScanCall, steps: int) -> list[ScanCall]:
    """`split`, unlike slicing, has a backward pass that is linear in the number of parts."""
    parts = {name: x.split(steps, -1) for name, x in call._asdict().items() if _has_time(name, x)}
    return [call._replace(**dict(zip(parts, values, strict=True))) for values in zip(*parts.values(), strict=True)]


def _packing(call: ScanCall | ConvCall) -> Packing | None:
    return None if call.cu_seqlens is None else Packing(call.cu_seqlens, call[0].shape[2])


def _time_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.movedim(-1, 0).to(dtype).contiguous()


def _matrix_blocks(matrix: Tensor, steps: int, dtype: torch.dtype) -> Iterable[Tensor]:
    """Return B or C as (time, batch, N, groups) blocks. A constant one has a group for each channel."""
    if matrix.dim() == 2:
        return repeat(matrix.T.to(dtype).contiguous()[None, None])
    return _time_first(matrix[:, None] if matrix.dim() == 3 else matrix, dtype).mT.split(steps)


def _times(values: Tensor, matrix: Tensor) -> Tensor:
    """Multiply (time, batch, N or 1, channels) by a block of B or C."""
    groups = matrix.shape[-1]
    if groups in (1, values.shape[-1]):
        return values * matrix
    return (values.unflatten(-1, (groups, -1)) * matrix[..., None]).flatten(-2)


def _recur(call: ScanCall, decays: Tensor, inputs: Tensor, h: Tensor, packing: Packing | None, time: int) -> Tensor:
    """Return the states of a block that starts at `time`. It may overwrite `inputs`."""
    operands, history = (decays, inputs, h), []
    in_place = packing is None and not needs_gradients(operands) and not is_transformed(operands)
    for step, (decay, value) in enumerate(zip(decays, inputs, strict=True), time):
        if packing is not None:
            start = 0 if call.state is None else call.state[packing.sequence[step : step + 1]].mT.to(h.dtype)
            h = torch.where(packing.position[step] == 0, start, h)
        h = value.addcmul_(decay, h) if in_place else torch.addcmul(value, decay, h)
        history.append(h)
    return inputs if in_place or not history else torch.stack(history)


def _steps(call: ScanCall, dtype: torch.dtype) -> Tensor:
    dt = _time_first(call.delta, dtype)
    if call.delta_bias is not None:
        dt = dt + call.delta_bias.to(dtype)
    return softplus(dt, threshold=_LINEAR_SOFTPLUS) if call.softplus else dt


def _interval(call: ScanCall, h: Tensor, final: Tensor, packing: Packing | None, time: int) -> list[Tensor]:
    """Scan from `time` on. States are (rows, N, channels); `final` is updated only if sequences are packed."""
    dtype, steps = h.dtype, max((_CPU_BLOCK if h.is_cpu else _GPU_BLOCK) // max(h.numel(), 1), 1)
    u, dt, A = _time_first(call.u, dtype), _steps(call, dtype), finite_rates(call.A.T.to(dtype)).contiguous()

    ys = []
    blocks = (dt[:, :, None].split(steps), (dt * u)[:, :, None].split(steps))
    for elapsed, drive, B, C in zip(
        *blocks, *(_matrix_blocks(m, steps, dtype) for m in (call.B, call.C)), strict=False
    ):
        states = _recur(call, (elapsed * A).exp_(), _times(drive, B), h, packing, time)
        ys.append((C.mT @ states)[:, :, 0] if C.shape[-1] == 1 else _times(states, C).sum(2))
        if len(states) > 0:
            h = states[-1]
            if packing is not None:
                last = packing.ends - 1 - time
                ends_here = (last >= 0) & (last < len(states)) & (packing.ends > packing.starts)
                final = torch.where(ends_here[:, None, None], states[last.clamp(0, len(states) - 1), 0], final)
        time += steps

    y = torch.cat(ys)
    if call.D is not None:
        y = torch.addcmul(y, u, call.D.to(dtype))
    if call.z is not None:
        y = y * silu(_time_first(call.z, dtype))
    return [y.to(call.u.dtype), h, final]


def _initial_states(call: ScanCall, packing: Packing | None) -> Tensor:
    if call.state is not None:
        return call.state.mT.to(working_dtype(call.u)).contiguous()
    rows, (channels, states) = len(call.u) if packing is None else packing.count, call.A.shape
    return call.u.new_zeros(rows, states, channels, dtype=working_dtype(call.u))


def scan(call: ScanCall) -> list[Tensor]:
    packing, steps = _packing(call), calls.checkpoint_interval(call.u.dtype)
    final = _initial_states(call, packing)
    h, ys = final[: len(call.u)], []
    checkpoints = final.new_empty(calls.checkpoint_shape(call)) if isinstance(call, calls.TrainingScanCall) else None
    for i, part in enumerate(_split(call, steps)):
        if checkpoints is not None:
            checkpoints[:, i : i + 1] = h.detach().mT.flatten(1)[:, None]
        y, h, final = _interval(part, h, final, packing, i * steps)
        ys.append(y)
    results = [torch.cat(ys).movedim(0, -1), (h if packing is None else final).mT][: 2 if call.want_state else 1]
    return results if checkpoints is None else [*results, checkpoints.flatten()]


def scan_aggregates(call: Any) -> list[Tensor]:
    """The first part is the whole sequence, and the others are empty."""
    found, h = calls.aggregates(call)["aggregates"].zero_(), _initial_states(call, None)
    steps, zeros = calls.checkpoint_interval(call.u.dtype), h
    parts = _split(call, steps)
    if not calls.is_backward(call):
        for part in parts:
            h = _interval(part, h, h, None, 0)[1]
    else:
        for part, dy in reversed(list(zip(parts, call.dy.split(steps, -1), strict=True))):
            (h,) = autograd.pull_back(
                partial(_interval, part, final=zeros, packing=None, time=0), [zeros], [dy.movedim(-1, 0), h]
            )
    found[:, 0, :, :-1] = h.mT
    for part in parts:
        found[:, 0, :, -1] += _steps(part, h.dtype).sum(0)
    return [found]


def scan_backward(call: Any) -> list[Tensor]:
    packing, steps = _packing(call), calls.checkpoint_interval(call.u.dtype)
    names = [call._fields[i] for i in autograd.inputs(call)]
    totals = {}
    for name, empty in zip(names, calls.gradients(call).values(), strict=True):
        totals[name] = empty if _has_time(name, empty) else torch.zeros_like(empty, dtype=working_dtype(call.u))
    initial, checkpoints = _initial_states(call, packing), call.checkpoints.view(calls.checkpoint_shape(call))
    first = initial[: len(call.u)]
    dfinal = torch.zeros_like(initial) if call.dfinal is None else call.dfinal.mT
    dh = dfinal if packing is None else torch.zeros_like(first)

    for i, part in reversed(list(enumerate(_split(call, steps)))):
        window = slice(i * steps, (i + 1) * steps)

        def run(h: Tensor, final: Tensor, *values: Tensor, part: Any = part, time: int = window.start) -> Any:
            return _interval(part._replace(**dict(zip(names, values, strict=True))), h, final, packing, time)

        values = [
            checkpoints[:, i].view_as(first.mT).mT if i > 0 else first,
            initial,
            *(getattr(part, name) for name in names),
        ]
        dh, dfinal, *found = autograd.pull_back(run, values, [call.dy[..., window].movedim(-1, 0), dh, dfinal])
        for name, gradient in zip(names, found, strict=True):
            if _has_time(name, gradient):
                totals[name][..., window] = gradient
            else:
                totals[name] += gradient
    if call.state is not None:
        totals["state"] += (dh if packing is None else dfinal).mT
    return list(totals.values())


def scan_step(call: ScanCall) -> list[Tensor]:
    y, final = scan(calls.token_as_sequence(call, call.state))
    return [y[..., 0], final]


def _convolve(extended: Tensor, call: ConvCall) -> Tensor:
    """Filter a signal whose first K - 1 steps are history."""
    dtype, taps = extended.dtype, call.weight.shape[1]
    weight, length = call.weight.to(dtype), extended.shape[2] - taps + 1
    bias = None if call.bias is None else call.bias.to(dtype)
    if suits_conv2d(extended, weight) and extended.numel() > 0 and length > 1:
        y = conv2d(extended[:, :, None], weight[:, None, None], groups=len(weight))[:, :, 0]  # conv1d drops the layout
        y = y if bias is None else y + bias[:, None]  # conv2d would sum its gradient too coarsely
    else:
        y = extended.new_zeros(()) if bias is None else bias[:, None]
        for tap in range(taps):
            y = torch.addcmul(y, extended[..., tap : tap + length], weight[:, tap, None])
    return (silu(y) if call.silu else y).to(call.x.dtype)


def conv(call: ConvCall) -> list[Tensor]:
    x, history, packing = call.x.to(working_dtype(call.x)), call.weight.shape[1] - 1, _packing(call)
    state = None if call.state is None else call.state.to(x.dtype)
    if packing is not None:
        extended, places, final = packing.with_histories(x, state, history)
        return [_convolve(extended, call)[..., places], final.to(call.x.dtype)][: 2 if call.want_state else 1]
    state = x.new_zeros(*x.shape[:2], history) if state is None else state
    extended = torch.cat([state.mT, x.mT], 1).mT if is_channel_last(x) else torch.cat([state, x], 2)
    return [_convolve(extended, call), extended[..., x.shape[2] :].to(call.x.dtype)][: 2 if call.want_state else 1]


def conv_step(call: ConvCall) -> list[Tensor]:
    sequence, shifted = calls.shift_token_in(call)
    return [conv(sequence)[0][..., 0], shifted]
