"""The gated MLP's CUDA sources, and the plans of their launches."""
