"""Hyena filters. Private: the public names are exported by `ridgeline`."""
