"""CUDA sources, and the plans that launch them."""
