"""The Hadamard transform."""
