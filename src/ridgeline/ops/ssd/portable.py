"""The family in plain PyTorch: GEMMs within each chunk, and a recurrence from chunk to chunk. Nothing is read back."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from ridgeline.ops.ssd import calls
from ridgeline.ops.ssd.calls import SsdCall, StepCall
from ridgeline.runtime.layouts import working_dtype
from ridgeline.runtime.packing import Packing

_CHUNK = 64
_LEAST_LOG = -1e4  # in place of minus infinity, whose products with zero are NaN


def step_sizes(call: Any, wide: torch.dtype) -> Tensor:
    dt = call.dt.to(wide) if call.dt_bias is None else call.dt.to(wide) + call.dt_bias.to(wide)
    return (softplus(dt, threshold=50) if call.softplus else dt).clamp(call.dt_min, call.dt_max)


def _with_skip(y: Tensor, call: Any) -> Tensor:
    return y if call.D is None else y + call.x.to(y.dtype) * (call.D if call.D.dim() > 1 else call.D[:, None])


def _chunked(x: Tensor, logs: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each chunk's outputs and last state if it started from zero, and the decay up to each of its steps.

    The axes are b for the batch, c for chunks, t and s for steps, g for groups, h for their heads, p and n.
    """
    ones = torch.ones(logs.shape[2], logs.shape[2], dtype=torch.bool, device=x.device)
    # Each sum of logs is taken afresh, since differences of longer sums would lose the small ones.
    spans = torch.where(ones.tril(-1), logs.permute(0, 1, 3, 4, 2)[..., None], 0).cumsum(-2)
    decays = torch.where(ones.tril(), spans, -math.inf).exp()
    weights = torch.einsum("bctgn,bcsgn->bcgts", C, B)[:, :, :, None] * decays
    states = torch.einsum("bcsghp,bcsgn->bcghpn", x * decays[..., -1, :].permute(0, 1, 4, 2, 3)[..., None], B)
    return torch.einsum("bcghts,bcsghp->bctghp", weights, x), states, logs.cumsum(2).exp()


def ssd(call: SsdCall) -> list[Tensor]:
    wide, (length, heads, _), groups = working_dtype(call.x), call.x.shape[1:], call.B.shape[2]
    dt, size = step_sizes(call, wide), min(max(length, 1), _CHUNK)
    initial = call.x.new_zeros(calls.state_shape(call), dtype=wide) if call.state is None else call.state.to(wide)
    initial = initial.unflatten(1, (groups, heads // groups))
    parts = [
        call.x.to(wide) * dt[..., None],
        (dt * call.A.to(wide)).clamp(min=_LEAST_LOG),
        call.B.to(wide),
        call.C.to(wide),
    ]
    if call.cu_seqlens is None:
        count = max(math.ceil(length / size), 1)
        parts = [
            torch.cat([each, each.new_zeros(len(each), count * size - length, *each.shape[2:])], 1) for each in parts
        ]
    else:  # each sequence moves to a chunk of its own, and the steps between them do nothing
        packing = Packing(call.cu_seqlens, length)
        count, firsts = (
            length // size + packing.count,
            packing.starts // size + torch.arange(packing.count, device=dt.device),
        )
        places, chunks = packing.spread(firsts * size), torch.arange(count, device=dt.device)
        parts = [each.new_zeros((1, count * size, *each.shape[2:])).index_copy(1, places, each) for each in parts]
        owners = torch.searchsorted(firsts, chunks, right=True) - 1
        restarts = list(zip(firsts[owners] == chunks, initial[owners].split(1), strict=True))
    x, logs, B, C = (each.unflatten(1, (count, size)) for each in parts)
    x, logs = (each.unflatten(3, (groups, heads // groups)) for each in (x, logs))
    y, own, decays = _chunked(x, logs, B, C)

    state, entering, leaving = initial if call.cu_seqlens is None else initial[:1], [], []
    for i, (added, decay) in enumerate(zip(own.unbind(1), decays[:, :, -1].unbind(1), strict=True)):
        entering.append(state if call.cu_seqlens is None else torch.where(*restarts[i], state))
        leaving.append(state := torch.addcmul(added, entering[-1], decay[..., None, None]))
    y = y + torch.einsum("bctgn,bcghpn->bctghp", C, torch.stack(entering, 1)) * decays[..., None]
    y = y.flatten(3, 4).flatten(1, 2)
    y = _with_skip(y[:, :length] if call.cu_seqlens is None else y[:, places], call).to(call.x.dtype).contiguous()
    if call.want_state and call.cu_seqlens is not None:
        state = torch.cat(leaving)[pad(firsts[1:], (0, 1), value=count) - 1]
    return [y, state.flatten(1, 2).contiguous()] if call.want_state else [y]


def aggregate(call: Any) -> list[Tensor]:
    wide = working_dtype(call.x)
    dt = step_sizes(call, wide)
    logs = (dt * call.A.to(wide)).clamp(min=_LEAST_LOG)
    if call.dy is None:
        later = pad(logs, (0, 0, 0, 1)).flip(1).cumsum(1).flip(1)[:, 1:]
        rows, side = call.x * (dt * later.exp())[..., None], call.B
    else:
        rows, side = call.dy * logs.cumsum(1).exp()[..., None], call.C
    groups = rows.unflatten(2, (side.shape[2], rows.shape[2] // side.shape[2]))
    return [torch.einsum("btghp,btgn->bghpn", groups, side.to(wide)).flatten(1, 2).contiguous()]


def step(call: StepCall) -> list[Tensor]:
    wide, members = call.state.dtype, call.x.shape[1] // call.B.shape[1]
    dt, (B, C) = step_sizes(call, wide), (each.to(wide).repeat_interleave(members, 1) for each in (call.B, call.C))
    added = (dt[..., None] * call.x)[..., None] * B[:, :, None]
    state = torch.addcmul(added, call.state, (dt * call.A).exp()[..., None, None])
    y = _with_skip((state @ C[..., None])[..., 0], call)
    return [y if call.z is None else y * silu(call.z.to(wide)), state]
