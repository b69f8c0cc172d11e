"""Mamba-1's functions, and the step of both scans."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.functional import linear, rms_norm

from ridgeline.compat._rows import on_rows
from ridgeline.compat.mamba_ssm.complex_scan import complex_scan
from ridgeline.ops.mamba import api, operations
from ridgeline.ops.mamba import checks as mamba_checks
from ridgeline.ops.mamba.calls import ScanCall
from ridgeline.runtime import checks
from ridgeline.runtime.layouts import working_dtype


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """`ridgeline.selective_scan` from a zero state. The last state has a gradient, which `mamba-ssm` drops.

    A complex `A` takes a loop in PyTorch. `B` and `C` are then complex and `(dim, N)`, or real with each step's two
    parts side by side, and the output is twice the real part.
    """
    if checks.require_tensor("A", A).is_complex():
        y, state = complex_scan(ScanCall(u, delta, A, B, C, D, z, delta_bias, bool(delta_softplus)))
        return (y, state) if return_last_state else y
    return api.selective_scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_final_state=return_last_state)


def _merge_heads(name: str, value: Any, axis: int, heads: tuple[int, ...]) -> Any:
    if value is None:
        return None
    if checks.require_tensor(name, value).shape[axis : axis + 2] != heads:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected (heads, dim) = {heads} from axis {axis}")
    return value.flatten(axis, axis + 1)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Scan one token, updating `state` in place.

    Args:
        state: (rows, dim, N) or (rows, heads, dim, N), in any floating dtype.
        x: (batch, dim) or (batch, heads, dim), as are `dt` and `z`.
        A: (dim, N) or (heads, dim, N).
        B: (batch, N) or (batch, groups, N), as is `C`.
        D: (dim,) or (heads, dim), as is `dt_bias`.
        state_batch_indices: (batch,), each token's row of `state`. A negative one marks padding.
    """
    if checks.require_tensor("state", state).dim() == 4:
        heads = tuple(state.shape[1:3])
        x, dt, z = (_merge_heads(name, value, 1, heads) for name, value in (("x", x), ("dt", dt), ("z", z)))
        A, D, dt_bias = (_merge_heads(name, v, 0, heads) for name, v in (("A", A), ("D", D), ("dt_bias", dt_bias)))
        merged = checks.writable("state", state).flatten(1, 2)
        y = selective_state_update(merged, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices)
        if state.stride(1) != state.shape[2] * state.stride(2):  # merging made a copy
            state.copy_(merged.unflatten(1, heads))
        return y.unflatten(1, heads)

    dtype = checks.require_tensor("x", x).dtype
    if checks.require_tensor("dt", dt).dtype != dtype or (isinstance(z, Tensor) and z.dtype != dtype):
        wide = working_dtype(x)  # mamba-ssm lets these three differ
        x, dt, z = x.to(wide), dt.to(wide), z.to(wide) if isinstance(z, Tensor) else z

    def step(rows: Tensor) -> Tensor:
        call = ScanCall(x, dt, A, B, C, D, z, dt_bias, bool(dt_softplus), rows, True)
        return operations.scan_step(call, mamba_checks.scan_step_in_any_precision)

    return on_rows(step, state, "state_batch_indices", state_batch_indices, x).to(dtype)


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """Run a mixer from its (batch, 2 * dim, length) projection to its (batch, length, d_model) output.

    `B` and `C` are projected from the convolution's output unless they are given. As in mamba-ssm, `B_proj_bias` and
    `C_proj_bias` belong to that projection alone. `checkpoint_lvl` changes nothing: the convolution's output and the
    steps are always kept for the backward pass.
    """
    if checkpoint_lvl not in (0, 1):
        raise ValueError(f"checkpoint_lvl is {checkpoint_lvl!r}, expected 0 or 1")
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, A, B, C, D, delta_bias
    y = mamba_inner_fn_no_out_proj(
        xz,
        *weights,
        B_proj_bias=B_proj_bias,
        C_proj_bias=C_proj_bias,
        delta_softplus=delta_softplus,
        b_rms_weight=b_rms_weight,
        c_rms_weight=c_rms_weight,
        dt_rms_weight=dt_rms_weight,
        b_c_dt_rms_eps=b_c_dt_rms_eps,
    )
    return linear(y.mT, out_proj_weight, None if out_proj_bias is None else out_proj_bias.to(out_proj_weight.dtype))


def mamba_inner_fn_no_out_proj(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    *,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """`mamba_inner_fn` up to the scan's (batch, dim, length) output, as Vision Mamba's copy of `mamba-ssm` has it."""
    checks.leader("xz", xz, "batch", "2 * dim", "length")
    if checks.require_tensor("conv1d_weight", conv1d_weight).dim() != 3 or xz.shape[1] != 2 * len(conv1d_weight):
        raise ValueError(f"conv1d_weight has shape {tuple(conv1d_weight.shape)}, expected ({xz.shape[1] / 2:g}, 1, K)")
    x, z = xz.chunk(2, 1)
    x = api.causal_conv1d(x, conv1d_weight.squeeze(1), conv1d_bias, "silu")
    projected, rank, states = linear(x.mT, x_proj_weight), delta_proj_weight.shape[1], A.shape[-1]
    states *= 2 if A.is_complex() else 1

    def normed(values: Tensor, weight: Tensor | None) -> Tensor:
        """Normalise along axis -2."""
        if weight is None:
            return values
        wide = working_dtype(values)
        return rms_norm(values.mT.to(wide), weight.shape, weight.to(wide), b_c_dt_rms_eps).to(values.dtype).mT

    def matrix(given: Tensor | None, columns: slice, bias: Tensor | None, weight: Tensor | None) -> Tensor:
        if given is None:
            given = (projected[..., columns] if bias is None else projected[..., columns] + bias.to(projected.dtype)).mT
            given = given.unflatten(1, (-1, 2)).mT.flatten(2) if A.is_complex() else given
        return normed(given, weight)

    delta = normed(linear(projected[..., :rank], delta_proj_weight).mT, dt_rms_weight)
    B = matrix(B, slice(rank, rank + states), B_proj_bias, b_rms_weight)
    C = matrix(C, slice(-states, None), C_proj_bias, c_rms_weight)
    return selective_scan_fn(x, delta, A, B, C, D, z, delta_bias, delta_softplus)
