"""Other packages' functions, with their signatures, on Ridgeline's kernels."""

from ridgeline.compat import causal_conv1d, evo2, fast_hadamard_transform, mamba_ssm, vortex
from ridgeline.compat._imports import install as install
from ridgeline.compat._imports import uninstall as uninstall

# The modules alone, since programs go through this list.
__all__ = ["causal_conv1d", "evo2", "fast_hadamard_transform", "mamba_ssm", "vortex"]
