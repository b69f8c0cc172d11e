"""The definition, for tests and the benchmark. In the activations' dtype it has the error of plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    eps_outside: bool = False,
    dtype: torch.dtype = torch.float64,
) -> list[Tensor]:
    h = x.to(dtype) if residual is None else x.to(dtype) + residual.to(torch.promote_types(dtype, residual.dtype))
    rms = torch.linalg.vector_norm(h.double(), dim=-1, keepdim=True) / max(h.shape[-1], 1) ** 0.5
    y = (h.double() / (rms + eps if eps_outside else (rms**2 + eps).sqrt())).to(dtype)
    y = y if weight is None else y * weight.to(dtype)
    return [y] if residual is None else [y, h]


def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    x, gate = x.to(dtype), torch.nn.functional.silu(z.to(dtype))
    groups = (x if norm_before_gate else x * gate).split(group_size or max(x.shape[-1], 1), -1)
    y = torch.cat([rms_norm(group, None, eps, dtype=dtype)[0] for group in groups], -1) * weight.to(dtype)
    return y * gate if norm_before_gate else y


def to_fp8(x: Tensor) -> Tensor:
    """Return the values that the codes and scales stand for."""
    x = x.double()
    scales = (x.abs().amax(-1, keepdim=True).log2().floor() - 7).clamp(min=-126).exp2()
    steps = scales * ((x / scales).abs().log2().floor().clamp(min=-6) - 3).exp2()
    return (x / steps).round() * steps
