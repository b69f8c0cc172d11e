"""The accuracy rule: errors against float64 are at most twice plain PyTorch's, or 1e-5 of the result's scale."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

PLAIN_FACTOR = 2
RELATIVE_FLOOR = 1e-5


@dataclass(frozen=True)
class Error:
    """The RMS error over the result's RMS, the largest error over its largest value, and their limits."""

    rms: float
    rms_limit: float
    largest: float
    largest_limit: float

    @property
    def passes(self) -> bool:
        return self.rms <= self.rms_limit and self.largest <= self.largest_limit  # false for NaN


def _relative(result: Tensor, exact: Tensor) -> tuple[float, float]:
    if exact.numel() == 0:
        return 0.0, 0.0
    error = result.double() - exact
    return float(error.norm()) / (float(exact.norm()) or 1), float(error.abs().max()) / (float(exact.abs().max()) or 1)


def measure(result: Tensor, exact: Tensor, plain: Tensor) -> Error:
    """Compare `result` with the float64 `exact`, allowing for the error of `plain` PyTorch in the same dtype."""
    if result.shape != exact.shape:
        raise ValueError(f"the result has shape {tuple(result.shape)}, expected {tuple(exact.shape)}")
    exact, plain = exact.detach(), plain.detach()
    rms, largest = _relative(result.detach(), exact)
    if not (is_finite := plain.isfinite()).all():
        # An overflow would lift the limits to infinity. There, PyTorch is credited with a single rounding.
        rounded = exact.to(plain.dtype)
        plain = plain.double().where(is_finite, rounded.double().where(rounded.isfinite(), exact))
    rms_limit, largest_limit = (max(PLAIN_FACTOR * e, RELATIVE_FLOOR) for e in _relative(plain, exact))
    return Error(rms, rms_limit, largest, largest_limit)
