"""The CUDA source and its launcher."""
