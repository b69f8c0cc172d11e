"""Mamba-2's scan, the state space dual (SSD)."""
