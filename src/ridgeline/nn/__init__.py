"""Modules built on Ridgeline's operations."""

from ridgeline.nn.hyena import HyenaMixer, HyenaState
from ridgeline.nn.mamba import MambaMixer, MambaState

__all__ = ["HyenaMixer", "HyenaState", "MambaMixer", "MambaState"]
