"""The definition. In float64 it is the reference. Nothing here is shared with the kernels or the PyTorch fallback."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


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
    dt_limit: tuple[float, float] | None = None,
    initial_state: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """Return y and the final state. The state is carried in float32 at least, and all else is rounded to `dtype`."""
    wide, heads = torch.promote_types(dtype, torch.float32), x.shape[2]
    x, (B, C) = x.to(dtype), (each.to(dtype).repeat_interleave(heads // B.shape[2], 2) for each in (B, C))
    dt = dt.to(dtype) if dt_bias is None else dt.to(dtype) + dt_bias.to(dtype)
    dt = softplus(dt, threshold=50) if dt_softplus else dt
    dt = dt if dt_limit is None else dt.clamp(*dt_limit)
    h = x.new_zeros((len(x), *x.shape[2:], B.shape[3]), dtype=wide) if initial_state is None else initial_state.to(wide)
    ys = [x[:, :0]]
    for x_t, dt_t, B_t, C_t in zip(*(each.unbind(1) for each in (x, dt, B, C)), strict=True):
        h = (dt_t.to(wide) * A.to(wide)).exp()[..., None, None] * h + (dt_t[..., None] * x_t)[..., None] * B_t[
            :, :, None
        ]
        ys.append((h.to(dtype) @ C_t[..., None]).movedim(3, 1))
    y = torch.cat(ys, 1)
    y = y if D is None else y + x * (D if D.dim() > 1 else D[:, None]).to(dtype)
    return y if z is None else y * silu(z.to(dtype)), h
