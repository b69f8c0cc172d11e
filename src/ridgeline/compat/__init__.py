"""Other packages' functions, with their signatures, on Ridgeline's kernels."""

from ridgeline.compat import causal_conv1d, evo2, fast_hadamard_transform, mamba_ssm, vortex
from ridgeline.compat._imports import install, uninstall

__all__ = ["causal_conv1d", "evo2", "fast_hadamard_transform", "install", "mamba_ssm", "uninstall", "vortex"]
