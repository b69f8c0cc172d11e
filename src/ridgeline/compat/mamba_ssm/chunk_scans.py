"""Mamba-2's functions. Their `chunk_size` changes no result, so the kernels keep to their own."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ridgeline.nn import mamba2_inner, mamba2_training
from ridgeline.nn.mamba2_inner import GatedNorm, Inner
from ridgeline.ops.mamba.checks import is_silu
from ridgeline.ops.ssd.api import ssd
from ridgeline.runtime import checks

NO_LIMIT = (0.0, math.inf)


class Rows:
    """Lays a batch's rows end to end if `seq_idx` is given. That is read back, to count the sequences."""

    def __init__(self, seq_idx: Tensor | None, like: Tensor) -> None:
        self._shape, self.cu_seqlens = like.shape[:2], None
        if seq_idx is not None and self._shape.numel():
            checks.per_row_integers("seq_idx", seq_idx, like, like.shape[1])
            starts = pad(seq_idx.diff() != 0, (1, 0), value=True)
            self.cu_seqlens = pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
            self._starts = starts

    def joined(self, x: Any) -> Any:
        return x if x is None or self.cu_seqlens is None else x.flatten(0, 1)[None]

    def apart(self, y: Tensor) -> Tensor:
        return y if self.cu_seqlens is None else y[0].unflatten(0, self._shape)

    def first_states(self, states: Tensor | None) -> Tensor | None:
        """A row's state belongs to its first sequence."""
        if states is None or self.cu_seqlens is None:
            return states
        counts = self._starts.sum(1)
        every = states.new_zeros((len(self.cu_seqlens) - 1, *states.shape[1:]))
        return every.index_copy(0, counts.cumsum(0) - counts, states)

    def last_states(self, states: Tensor, dtype: torch.dtype | None) -> Tensor:
        return (states if self.cu_seqlens is None else states[self._starts.sum(1).cumsum(0) - 1]).to(dtype)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = NO_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`ridgeline.ssd`.

    Args:
        seq_idx: (batch, length), each token's sequence within its row.
        cu_seqlens: As in `mamba-ssm`, it only serves `return_varlen_states`. It must agree with `seq_idx`.
        return_varlen_states: Also return each of those sequences' states, last.
        state_dtype: Of the states that are returned. By default they are float32.
    """
    checks.leader("x", x, "batch", "length", "heads", "P")
    rows, wants_states = Rows(seq_idx, x), return_final_states or return_varlen_states
    if return_varlen_states:
        checks.sequences(cu_seqlens := checks.require_tensor("cu_seqlens", cu_seqlens), x, x.shape[1])
        if cu_seqlens.tolist() != ([0, x.shape[1]] if rows.cu_seqlens is None else rows.cu_seqlens.tolist()):
            raise ValueError("cu_seqlens and seq_idx have different boundaries, expected the same")
    x, dt, B, C, z = map(rows.joined, (x, dt, B, C, z))
    found = ssd(
        *(x, dt, A, B, C, D, z, dt_bias, dt_softplus),
        dt_limit=dt_limit,
        initial_state=rows.first_states(initial_states),
        return_final_state=wants_states,
        cu_seqlens=rows.cu_seqlens,
    )
    if not wants_states:
        return rows.apart(found)
    final = [rows.last_states(found[1], state_dtype)] if return_final_states else []
    return rows.apart(found[0]), *final, *([found[1].to(state_dtype)] if return_varlen_states else [])


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = NO_LIMIT,
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """Run a Mamba-2 mixer from its (batch, length, width) projection. The states are the scan's alone."""
    checks.leader("zxbcdt", zxbcdt, "batch", "length", "width")
    size = D.shape[1] if checks.require_tensor("D", D).dim() == 2 else checks.integer("headdim", headdim, least=1)
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError("outproj_bias was given without outproj_weight")
    norm: Any = None
    if rmsnorm_weight is not None:
        norm = GatedNorm(rmsnorm_weight, rmsnorm_eps, len(A) * size // ngroups, norm_before_gate)
    activation = "silu" if is_silu(activation) else None
    inner = Inner(conv1d_weight, conv1d_bias, dt_bias, A, D, size, ngroups, dt_limit, norm, activation)
    rows = Rows(seq_idx, zxbcdt)
    projected, out = rows.joined(zxbcdt), (outproj_weight, outproj_bias)
    if initial_states is None and not return_final_states:
        return rows.apart(mamba2_training.output(inner, projected, out, rows.cu_seqlens))
    state = None, rows.first_states(initial_states)
    y, final = mamba2_inner.sequence(inner, projected, state, return_final_states, cu_seqlens=rows.cu_seqlens)
    y = rows.apart(y if outproj_weight is None else linear(y, outproj_weight, outproj_bias))
    return y if final is None else (y, rows.last_states(final.scan, state_dtype))
