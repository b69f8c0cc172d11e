"""The benchmark behind `ridgeline bench`. Private."""
