"""The norms. RMSNorms without a bias take Ridgeline's kernels, and the others PyTorch's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, layer_norm, silu

from ridgeline.nn.mamba2 import GatedRMSNorm
from ridgeline.ops.norm.api import gated_rms_norm, rms_norm
from ridgeline.runtime.layouts import working_dtype


def _normed(h: Tensor, weight: Any, bias: Any, eps: float, is_rms: bool, size: int | None = None) -> Tensor:
    groups = h.to(working_dtype(h)).unflatten(-1, (-1, size or h.shape[-1]))
    y = (rms_norm(groups, None, eps) if is_rms else layer_norm(groups, groups.shape[-1:], eps=eps)).flatten(-2)
    return y * weight if bias is None else y * weight + bias


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Normalise `h = dropout(x * rowscale) + dropout(x1) + residual`.

    Returns:
        The result, then one with `weight1` and `bias1` if those are given, then with `prenorm` also `h`.
    """
    if return_dropout_mask:
        raise NotImplementedError("Ridgeline's layer_norm_fn does not return its dropout mask")
    dtype = x.dtype
    stream = residual.dtype if residual is not None else working_dtype(x) if residual_in_fp32 else dtype
    x = x if rowscale is None else (x * rowscale[..., None]).to(dtype)
    x = dropout(x, dropout_p) if x1 is None else dropout(x, dropout_p) + dropout(x1, dropout_p)
    if is_rms_norm and bias is None and weight1 is None and stream in (dtype, working_dtype(x)):
        found = rms_norm(x, weight, eps, residual=residual)
        *results, h = (found, x) if residual is None else found
    else:
        h = x if residual is None else x + residual
        pairs = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
        results = [_normed(h, *pair, eps, is_rms_norm).to(dtype) for pair in pairs]
    results += [h.to(stream)] if prenorm else []
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`layer_norm_fn` as an RMSNorm."""
    options = eps, dropout_p, rowscale, prenorm, residual_in_fp32, True, return_dropout_mask
    return layer_norm_fn(x, weight, bias, residual, x1, weight1, bias1, *options)


class RMSNorm(nn.Module):
    """`rms_norm_fn` with a weight."""

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.eps, self.drop = eps, nn.Dropout(dropout_p) if dropout_p > 0 else None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        x = x if self.drop is None else self.drop(x)
        return rms_norm_fn(
            x, self.weight, None, residual, eps=self.eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32
        )


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """Normalise groups of `x`, and gate the result or `x` with `silu(z)`."""
    if is_rms_norm and bias is None and z is not None and z.dtype == x.dtype:
        return gated_rms_norm(x, z, weight, eps, group_size=group_size, norm_before_gate=norm_before_gate)
    gate = 1 if z is None else silu(z.to(working_dtype(z)))
    y = _normed(x if norm_before_gate else x * gate, weight, bias, eps, is_rms_norm, group_size)
    return (y * gate if norm_before_gate else y).to(x.dtype)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`layernorm_fn` as an RMSNorm."""
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, True)


class RMSNormGated(GatedRMSNorm):
    """`rmsnorm_fn` with a weight: the `RMSNorm` of `layernorm_gated`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, group_size, norm_before_gate, device=device, dtype=dtype)
        self.register_parameter("bias", None)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, None, z, self.eps, self.group_size, self.norm_before_gate)


class LayerNormGated(RMSNormGated):
    """`layernorm_fn` with a weight and a bias: the `LayerNorm` of `layernorm_gated`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, group_size, norm_before_gate, device, dtype)
        self.bias = nn.Parameter(torch.zeros_like(self.weight))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return layernorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)
