"""What calibration learns of a layer: the mean squares of its input channels, or all their second moments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.integrations import experts
from ridgeline.ops.mlp.portable import FUNCTIONS
from ridgeline.runtime.layouts import flat_rows

_SHRINKAGE = 0.5  # rows for each channel at which correlations count half, since few rows show false ones
_FLOOR = 0.01  # of the median channel's mean square. A channel that was dead in calibration may not be so later.
_PRIOR_ROWS = 4  # as if so many had that mean square in every channel
_BORROWED_ROWS, _BORROWED_WEIGHT = 256, 0.5  # that each expert is given beside its own


def _sums(rows: Tensor, full: bool) -> Tensor:
    rows = rows.float()
    return rows.T @ rows if full else rows.square().sum(0)


def _regularised(sums: Tensor, count: int) -> Tensor:
    """Overwrite `sums` with what has a positive diagonal, whose largest entry is about 1."""
    diagonal = sums.diagonal() if sums.dim() == 2 else sums
    if not diagonal.isfinite().all():
        raise ValueError("its inputs hold a NaN or an infinity, or their squares overflow")
    if (largest := diagonal.max()) == 0:
        diagonal.fill_(1)
        return sums
    squares = diagonal / largest
    sums.mul_(count / (count + _SHRINKAGE * len(sums)) / largest)
    diagonal.copy_(squares + (_FLOOR + _PRIOR_ROWS / count) * squares[squares > 0].median())
    return sums


def _real_rows(rows: Tensor, mask: Tensor | None) -> Any:
    return slice(None) if mask is None or mask.numel() != len(rows) else mask.flatten().to(rows.device)


class LinearMoments:
    """`prepare` takes the layer's float32 inputs to what its weights multiply."""

    def __init__(self, full: bool, prepare: Callable[[Tensor], Tensor]) -> None:
        self._full, self._prepare = full, prepare
        self._sums: Tensor | None = None
        self.count = 0

    def add(self, mask: Tensor | None, input: Tensor) -> None:
        rows = flat_rows(input)
        rows = rows[_real_rows(rows, mask)]
        sums = _sums(self._prepare(rows.float()), self._full)
        self._sums, self.count = sums if self._sums is None else self._sums.add_(sums), self.count + len(rows)

    def take(self) -> Tensor:
        """Return `(1, K)` or `(1, K, K)`, once."""
        sums: Any = self._sums
        self._sums = None
        return _regularised(sums, self.count)[None]


class ExpertMoments:
    """Keeps the inputs and their routing, which take far less room than the moments of all experts.

    A row counts by its routing weight. Each expert also borrows some rows of all, so one that saw no token is
    calibrated on those.
    """

    def __init__(self, module: nn.Module, full: bool) -> None:
        self._module, self._full = module, full
        self._calls: list[tuple[Tensor, ...]] = []
        self.count = 0

    def add(self, mask: Tensor | None, *args: Any, **keywords: Any) -> None:
        x, indices, weights = experts.routing(self._module, *args, **keywords)
        kept = torch.arange(len(x), device=x.device)[_real_rows(x, mask)]
        kept = kept[(indices[kept] >= 0).any(1)]
        self._calls.append((x[kept], indices[kept], weights[kept].float()))
        self.count += len(kept)

    def _rows(self, expert: int) -> tuple[Tensor, Tensor]:
        if len(self._calls) > 1:
            self._calls = [tuple(map(torch.cat, zip(*self._calls, strict=True)))]
        x, indices, weights = self._calls[0]
        tokens, slots = torch.where(indices == expert)
        borrowed = x[:: max(len(x) // _BORROWED_ROWS, 1)]
        lent_weight = (_BORROWED_WEIGHT * weights.mean()).expand(len(borrowed))
        return torch.cat([x[tokens], borrowed]), torch.cat([weights[tokens, slots], lent_weight])[:, None]

    def of(self, chosen: range, is_down: bool) -> Tensor:
        """Return the moments of these experts' inputs, or of their intermediate activations."""
        dense, activate = experts.matrices(self._module), FUNCTIONS[str(experts.activation(self._module))]
        found = []
        for expert in chosen:
            rows, weights = self._rows(expert)
            if is_down:
                *gate, up = (rows @ dense[layer][expert].to(rows).T for layer in dense if layer != "down")
                rows = activate(gate[0]) * up if gate else activate(up)
            found.append(_regularised(_sums(rows * weights, self._full), len(rows)))
        return torch.stack(found)
