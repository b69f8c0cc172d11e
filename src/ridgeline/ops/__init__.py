"""The families of operations. Each has its public functions in `api.py`; the rest is private."""
