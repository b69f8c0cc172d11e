"""NVFP4: quantisation, dequantisation and GEMMs on 4-bit weights."""
