"""Put Ridgeline's kernels into other libraries' models. Private: `ridgeline` exports the public names."""
