"""Enumerate the family's kernels."""

from itertools import product

from ridgeline.ops.norm import routes
from ridgeline.ops.norm.kernels import gated
from ridgeline.ops.norm.kernels.rms_norm import backward_kernel, forward_kernel, to_fp8_kernel
from ridgeline.runtime.device import ADA

TYPES = [("bf16",) * 3, ("f16", "f32", "f32"), ("f32",) * 3, ("bf16", "bf16", "f32")]
WIDTHS = [1, 128, 1001, 1920, 4096, 8191, routes.WIDEST_RAGGED, routes.WIDEST]


def kernels(gpu, exhaustive):
    """By default a narrow row, and those that need the most registers."""
    for width, types, norm_first in (
        product([*WIDTHS[:5], routes.WIDEST_GATED], TYPES, (False, True))
        if exhaustive
        else [(4096, TYPES[3], False), (4095, TYPES[2], True)]
    ):
        yield from (gated.kernel(routes.choose(width), types[0], types[2], norm_first, way) for way in (False, True))
    sample = [(128, TYPES[0]), (routes.WIDEST, TYPES[2]), (routes.WIDEST_RAGGED - 1, TYPES[1])]
    for width, types in product(WIDTHS, TYPES) if exhaustive else sample:
        route = routes.choose(width)
        yield from (forward_kernel(route, *types, True, False), backward_kernel(route, *types))
        if route.whole and gpu.architecture >= ADA:
            yield forward_kernel(route, *types, True, True)
            yield to_fp8_kernel(
                routes.choose(routes.WIDEST_TO_FP8) if width == routes.WIDEST else route, types[0], True
            )
