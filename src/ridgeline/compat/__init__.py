"""Other packages' functions, with their signatures, on Ridgeline's kernels."""

from ridgeline.compat import vortex

__all__ = ["vortex"]
