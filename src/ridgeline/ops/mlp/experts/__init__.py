"""A mixture of experts with NVFP4 weights."""
