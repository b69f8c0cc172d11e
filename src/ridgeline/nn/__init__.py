"""Modules built on Ridgeline's operations."""

from ridgeline.nn.hyena import HyenaMixer, HyenaState

__all__ = ["HyenaMixer", "HyenaState"]
