"""Enumerate the family's kernels."""

from itertools import product

from ridgeline.ops.norm import routes
from ridgeline.ops.norm.kernels.rms_norm import backward_kernel, forward_kernel

TYPES = [("bf16",) * 3, ("f16", "f32", "f32"), ("f32",) * 3, ("bf16", "bf16", "f32")]
WIDTHS = [1, 128, 1001, 1920, 4096, 8191, routes.WIDEST_RAGGED, routes.WIDEST]


def kernels(exhaustive):
    """By default a narrow row, and those that need the most registers."""
    sample = [(128, TYPES[0]), (routes.WIDEST, TYPES[2]), (routes.WIDEST_RAGGED - 1, TYPES[1])]
    for width, types in product(WIDTHS, TYPES) if exhaustive else sample:
        yield from (forward_kernel(routes.choose(width), *types, True), backward_kernel(routes.choose(width), *types))
