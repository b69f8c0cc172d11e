"""Modules built on Ridgeline's operations."""

from ridgeline.nn.experts import NVFP4Experts
from ridgeline.nn.hadamard import Hadamard
from ridgeline.nn.hyena import HyenaMixer, HyenaState
from ridgeline.nn.mamba import MambaMixer, MambaState
from ridgeline.nn.mamba2 import GatedRMSNorm, Mamba2Mixer
from ridgeline.nn.mlp import GatedMLP
from ridgeline.nn.nvfp4 import NVFP4Linear

__all__ = [
    "GatedMLP",
    "GatedRMSNorm",
    "Hadamard",
    "HyenaMixer",
    "HyenaState",
    "Mamba2Mixer",
    "MambaMixer",
    "MambaState",
    "NVFP4Experts",
    "NVFP4Linear",
]
