"""Steps on chosen rows of a larger cache, as continuous batching asks for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ridgeline.runtime import checks


def on_rows(step: Callable[[Tensor], Tensor], cache: Tensor, name: str, indices: Tensor | None, x: Tensor) -> Tensor:
    """Run `step`, which updates the state that it is given, on `cache[indices]`, without reading the indices back.

    An index outside the cache marks padding: its output is zero, and no row changes.
    """
    if indices is None:
        return step(cache)
    checks.per_row_integers(name, indices, x)
    rows = indices.long().clamp(0, len(cache) - 1)
    is_real, state = rows == indices, cache[rows]
    y = step(state)
    if len(rows) > 0:
        # Padding repeats the write of a real row, or if there is none puts back what its row held.
        source = torch.where(is_real, torch.arange(len(rows), device=rows.device), is_real.int().argmax())
        cache[rows[source]] = torch.where(is_real.any(), state[source], cache[rows[source]])
    return torch.where(is_real.view(-1, *[1] * (y.dim() - 1)), y, 0)
