"""A Mamba-2 mixer from its projection to its output as one node of autograd.

Separate nodes would keep the convolution's and the norm's outputs, and copy their gradients together twice. This one
keeps only the projection and the scan's output, and its kernels write each gradient where it belongs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ridgeline.nn import layers, mamba2_inner
from ridgeline.nn.mamba2_inner import GatedNorm, Inner
from ridgeline.ops.mamba.api import causal_conv1d
from ridgeline.ops.mamba.calls import ConvBackwardCall
from ridgeline.ops.mamba.operations import CONV_BACKWARD
from ridgeline.ops.norm.calls import GatedBackwardCall
from ridgeline.ops.norm.checks import groups_of
from ridgeline.ops.norm.operations import GATED_BACKWARD
from ridgeline.ops.ssd.api import ssd
from ridgeline.ops.ssd.calls import BackwardCall
from ridgeline.ops.ssd.checks import limits
from ridgeline.ops.ssd.operations import SSD_BACKWARD
from ridgeline.runtime import autograd, torch_private
from ridgeline.runtime.dispatch import autocast, autocast_weight, needs_gradients
from ridgeline.runtime.layouts import flat_rows

_WEIGHTS = 5  # the first fields of an `Inner`


def _inner(sizes: Inner, weights: Sequence[Any]) -> Inner:
    norm: Any = sizes.norm
    return Inner(*weights[:_WEIGHTS], *sizes[_WEIGHTS:])._replace(norm=replace(norm, weight=weights[_WEIGHTS]))  # type: ignore[arg-type]


def _convolved(inner: Inner, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return causal_conv1d(x.mT, inner.conv_weight, inner.conv_bias, inner.activation, cu_seqlens=cu_seqlens).mT


def _projected_out(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return x if weight is None else linear(x, weight, bias)


def _gradients(
    inner: Inner, cu_seqlens: Tensor | None, projected: Tensor, y: Tensor, dnormed: Tensor, want_normed: bool
) -> tuple[list[Any], list[Tensor]]:
    """Return those of the projection and the weights, and the norm's output if it is wanted."""
    norm: Any = inner.norm
    dprojected = projected.new_empty(projected.shape)
    (_, z, x, dt), (_, dz, dx, ddt) = inner.split(projected), inner.split(dprojected)
    options = norm.eps, groups_of(y, norm.group_size), norm.norm_before_gate
    dy, dnorm, *normed = GATED_BACKWARD.into(dz, GatedBackwardCall(y, z, norm.weight, *options, dnormed, want_normed))

    inputs, dconvolved = inner.scan_inputs(_convolved(inner, x, cu_seqlens)), x.new_empty(x.shape)
    own, *sides = inner.scan_inputs(dconvolved)
    scan = inputs[0], dt, inner.A, *inputs[1:], inner.D, inner.dt_bias, True, *limits(inner.dt_limit)
    own_dt, dA, dB, dC, dD, dbias = SSD_BACKWARD.into(
        own, BackwardCall(*scan, None, False, cu_seqlens, inner.by_heads(dy))
    )
    for target, found in zip((ddt, *sides), (own_dt, dB, dC), strict=True):
        target.copy_(found)

    conv = x.mT, inner.conv_weight, inner.conv_bias, inner.activation is not None, None, False, cu_seqlens
    dweight, dconv_bias = (*CONV_BACKWARD.into(dx.mT, ConvBackwardCall(*conv, dconvolved.mT)), None)[:2]
    return [dprojected, dweight, dconv_bias, dbias, dA, dD, dnorm], normed


class _Mixing(torch.autograd.Function):
    """`weights` are those of an `Inner`, its norm's, and the output projection's weight and bias."""

    @staticmethod
    def forward(ctx: Any, sizes: Inner, cu_seqlens: Tensor | None, projected: Tensor, *weights: Any) -> Tensor:
        inner = _inner(sizes, weights)
        _, z, x, dt = inner.split(projected)
        y = inner.scan(ssd, _convolved(inner, x, cu_seqlens), dt, cu_seqlens=cu_seqlens)
        ctx.sizes = _inner(sizes, [None] * len(weights))
        ctx.save_for_backward(y.flatten(2), cu_seqlens, projected, *weights)
        return _projected_out(inner.gated(y, z), *weights[-2:])

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
        y, cu_seqlens, projected, *weights = ctx.saved_tensors
        if torch.is_grad_enabled() or torch_private.is_transformed([dout]):
            return None, None, *_Mixing._differentiable(ctx, dout, cu_seqlens, [projected, *weights])
        out_weight, (wants_weight, wants_bias) = weights[-2], ctx.needs_input_grad[-2:]
        with torch.autocast(y.device.type, enabled=False):
            dnormed = dout if out_weight is None else dout @ out_weight
            found, normed = _gradients(_inner(ctx.sizes, weights), cu_seqlens, projected, y, dnormed, wants_weight)
            dweight = flat_rows(dout).T @ flat_rows(normed[0]) if wants_weight else None
            return None, None, *found, dweight, flat_rows(dout).sum(0) if wants_bias else None

    @staticmethod
    def _differentiable(ctx: Any, dout: Tensor, cu_seqlens: Tensor | None, values: list[Any]) -> list[Any]:
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed]

        def composed(*leaves: Tensor) -> list[Tensor]:
            projected, *weights = (dict(enumerate(values)) | dict(zip(wanted, leaves, strict=True))).values()
            normed, _ = mamba2_inner.sequence(_inner(ctx.sizes, weights), projected, cu_seqlens=cu_seqlens)
            return [_projected_out(normed, *weights[-2:])]

        found = dict(zip(wanted, autograd.pull_back(composed, [values[i] for i in wanted], [dout]), strict=True))
        return [found.get(i) for i in range(len(values))]


def output(
    inner: Inner, projected: Tensor, out: Callable[[Tensor], Tensor] | tuple[Any, Any], cu_seqlens: Tensor | None = None
) -> Tensor:
    """Run sequences from zero states. `out` is the output projection, or its weight and bias."""
    if type(out) is torch.nn.Linear and layers.matrices(out):
        out = out.weight, out.bias
    weight, bias = out if isinstance(out, tuple) else (None, None)
    projected, norm = autocast(projected), inner.norm
    if (
        isinstance(norm, GatedNorm)
        and torch_private.is_eager()
        and needs_gradients((projected, *inner[:_WEIGHTS], norm.weight, weight, bias))
        and inner.split(projected)[0].shape[-1] == 0
    ):
        weights = *inner[:_WEIGHTS], norm.weight, autocast_weight(weight), autocast(bias)
        y = _Mixing.apply(inner, cu_seqlens, projected, *weights)
    else:
        y = _projected_out(mamba2_inner.sequence(inner, projected, cu_seqlens=cu_seqlens)[0], weight, bias)
    return y if isinstance(out, tuple) else out(y)
