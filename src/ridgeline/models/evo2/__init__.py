"""Evo 2, the StripedHyena 2 model of DNA (Brixi et al., 2025)."""
