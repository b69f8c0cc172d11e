"""RMSNorm, fused with the residual sum before it, and the rounding of rows to FP8."""
