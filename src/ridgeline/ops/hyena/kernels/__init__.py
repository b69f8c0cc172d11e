"""CUDA sources of the Hyena family, and their launchers."""
