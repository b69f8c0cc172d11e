"""transformers' `generate` on Ridgeline's loop."""
