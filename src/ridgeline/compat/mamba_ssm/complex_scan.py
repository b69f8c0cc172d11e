"""The selective scan with a complex `A`, a step at a time in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ridgeline.ops.mamba.calls import ScanCall
from ridgeline.runtime import checks
from ridgeline.runtime.dispatch import report_fallback
from ridgeline.runtime.layouts import working_dtype


def _by_step(name: str, given: Tensor, call: ScanCall) -> tuple[Tensor, ...]:
    """Return each step's B or C as (batch, groups, 1, N), or as (1, channels, 1, N) if it is constant."""
    (batch, channels, length), states = call.u.shape, call.A.shape[1]
    if checks.require_beside(name, given, call.u).dim() == 2:
        checks.shape(name, given, call.A.shape, "(dim, N)")
        return (given[None, :, None],) * length
    checks.floating(name, given)
    given = given[:, None] if given.dim() == 3 else given
    if given.dim() != 4 or given.shape[1] == 0 or channels % given.shape[1]:
        raise ValueError(f"{name} has shape {tuple(given.shape)}, expected groups that divide {channels} channels")
    checks.shape(name, given, (batch, given.shape[1], states, 2 * length), "(batch, groups, N, 2 * length)")
    given = given.to(working_dtype(call.u))
    return torch.complex(given[..., 0::2], given[..., 1::2])[:, :, None].unbind(-1)


def _times(values: Tensor, side: Tensor) -> Tensor:
    return (values.unflatten(1, (side.shape[1], -1)) * side).flatten(1, 2)


def complex_scan(call: ScanCall) -> tuple[Tensor, Tensor]:
    """Return the output and the last state."""
    u, A = call.u, call.A
    checks.leader("u", u, "batch", "dim", "length")
    checks.shape("A", checks.require_beside("A", A, u), (u.shape[1], A.shape[-1]), "(dim, N)")
    for name in ("delta", *["z"] * (call.z is not None)):
        checks.alike(name, getattr(call, name), u)
    for name in ("D", "delta_bias"):
        checks.optional(name, getattr(call, name), u, (u.shape[1],), "(dim,)")
    sides = _by_step("B", call.B, call), _by_step("C", call.C, call)
    if u.is_cuda:
        report_fallback("selective_scan", "there is no kernel for a complex A")

    x, dt = (each.to(working_dtype(u)) for each in (u, call.delta))
    dt = dt if call.delta_bias is None else dt + call.delta_bias[:, None]
    dt = softplus(dt) if call.softplus else dt
    state, outputs = A.new_zeros((len(u), *A.shape)), [x[..., :0]]
    for x_t, dt_t, B_t, C_t in zip(x[..., None].unbind(2), dt[..., None].unbind(2), *sides, strict=True):
        state = (dt_t * A).exp() * state + _times(dt_t * x_t, B_t)
        outputs.append(2 * _times(state, C_t).real.sum(2, keepdim=True))
    y = torch.cat(outputs, 2) if call.D is None else torch.cat(outputs, 2) + x * call.D[:, None]
    return (y if call.z is None else y * silu(call.z.to(x.dtype))).to(u.dtype), state
