"""Enumerate the family's kernels for a GPU."""

from itertools import product

from ridgeline.ops.hadamard import matrices, routes
from ridgeline.ops.hadamard.kernels.transform import Options, kernels_for
from tests.common import ELEMENTS

# A plain call, signs on the way in beside gaps between rows, signs on the way out, and a plain inverse.
OPTIONS = [Options(), Options(False, 4, True), Options(True, 1), Options(True)]
# One of each structure, and those that need the most registers.
SAMPLE = [(28, "bf16", 1), (128, "f16", 2), (4096, "bf16", 0), (32768, "bf16", 0), (28672, "f32", 0), (2**20, "f16", 2)]


def kernels(gpu, exhaustive):
    every = product(matrices.SIZES, ELEMENTS, range(len(OPTIONS)))
    found = {}
    for size, element, option in every if exhaustive else SAMPLE:
        route = routes.choose(gpu, size, 4 if element == "f32" else 2, OPTIONS[option].is_plain)
        found |= {kernel.variant: kernel for kernel in kernels_for(route, element, OPTIONS[option])}
    return found.values()
