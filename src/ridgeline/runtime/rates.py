"""Rates of decay: a state is multiplied by `exp(rate * time)`."""

from __future__ import annotations

from torch import Tensor

# Minus infinity forgets at once, but gives NaN at time 0. This forgets as well, and times any length is finite in fp32.
FASTEST_RATE = -1e20


def finite_rates(rates: Tensor) -> Tensor:
    """Return float32 or float64 `rates` with `FASTEST_RATE` in place of those below it."""
    return rates.clamp(min=FASTEST_RATE)
