"""RMSNorm, fused with the residual sum before it."""
