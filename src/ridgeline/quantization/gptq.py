"""GPTQ (Frantar et al., 2022): round one input channel at a time, and let the later ones make up for its error.

This is its LDLQ form (Chee et al., 2023), which needs one Cholesky factorisation and no inverse. The channels with the
largest inputs go first. Each keeps its own block's scale, so nothing is permuted in the result.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.ops.nvfp4.calls import BLOCK

_VALUES = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)
_CODES = (15, 14, 13, 12, 11, 10, 9, 0, 1, 2, 3, 4, 5, 6, 7)
_PANEL = 128  # channels whose errors reach the others in one GEMM
_DAMPINGS = (0.01, 0.1, 1, 10)  # of each channel's own mean square, to be tried in turn


class Feedback(NamedTuple):
    order: Tensor  # (matrices, K): the channels, the last to be rounded first
    factor: Tensor  # (matrices, K, K) in that order: entry (i, j) of channel i's error is added to channel j
    importance: Tensor  # (matrices, K), in the channels' own order: what a squared error costs once it is made up for


def feedback(hessians: Tensor) -> Feedback:
    """`hessians` are the inputs' second moments, `(matrices, K, K)` with a positive diagonal."""
    squares, order = hessians.diagonal(dim1=1, dim2=2).sort(stable=True)
    matrices = torch.arange(len(order), device=order.device)[:, None, None]
    for damping in _DAMPINGS:
        factor = hessians[matrices, order[:, :, None], order[:, None]]
        factor.diagonal(dim1=1, dim2=2).mul_(1 + damping)
        factor, failures = torch.linalg.cholesky_ex(factor)
        if not failures.any():
            roots = factor.diagonal(dim1=1, dim2=2).clone()
            return Feedback(order, factor.div_(roots[:, None]), squares.scatter(1, order, roots.square()))
    raise ValueError("the second moments of its inputs cannot be factorised")


def codes(w: Tensor, units: Tensor, found: Feedback) -> Tensor:
    """Return the packed codes of `w`, `(matrices, N, K)`. `units` are what a code of 1 stands for in each block."""
    order, factor, _ = found
    values = torch.tensor(_VALUES, dtype=torch.float32, device=w.device)
    middles, matrices = (values[1:] + values[:-1]) / 2, torch.arange(len(w), device=w.device)
    # (K, matrices, N), so that a channel is contiguous. Each weight gives way to its error once it is rounded.
    errors, units = w.permute(2, 0, 1)[order.T, matrices].float().contiguous(), units.permute(2, 0, 1).contiguous()
    chosen = torch.empty(errors.shape, dtype=torch.uint8, device=w.device)
    for start in reversed(range(0, len(errors), _PANEL)):
        panel, rounded = slice(start, start + _PANEL), slice(start + _PANEL, None)
        targets = torch.baddbmm(
            errors[panel].transpose(0, 1), factor[:, rounded, panel].mT, errors[rounded].transpose(0, 1)
        )
        targets, own_units = targets.transpose(0, 1).contiguous(), units[order[:, panel].T // BLOCK, matrices]
        indices = torch.empty(targets.shape, dtype=torch.int64, device=w.device)
        shares = factor[:, panel, panel].permute(1, 2, 0)[..., None]
        for target, unit, index, error, share in reversed(
            [*zip(targets, own_units, indices, errors[panel], shares, strict=True)]
        ):
            torch.bucketize(target / unit, middles, out=index)
            targets.addcmul_(share, error.addcmul_(values.take(index), unit, value=-1))
        chosen[order[:, panel].T, matrices] = torch.tensor(_CODES, dtype=torch.uint8, device=w.device).take(indices)
    return (chosen[0::2] | chosen[1::2] << 4).permute(1, 2, 0).contiguous()
