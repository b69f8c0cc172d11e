"""Enumerate the family's kernels for a GPU."""

from itertools import product

from ridgeline.ops.ssd import routes
from ridgeline.ops.ssd.kernels import launches

# Whether it is reversed, gives outputs, and saves states.
PASSES = [(False, True, False), (True, True, True), (False, False, True), (False, False, False), (True, False, False)]


def kernels(gpu, exhaustive):
    yield from map(launches.small_kernel, ("finish", "step"))
    for element, states in product(("bf16", "f16"), (64, 128, 256)) if exhaustive else [("bf16", 128), ("bf16", 256)]:
        if route := routes.choose(gpu, routes.Shape(1, 1, 1, 64, 1, states), 2):
            is_whole = exhaustive or states == 128
            for each in PASSES if exhaustive else PASSES[:3] if is_whole else PASSES[1:2]:
                yield launches.scan_kernel(gpu, element, states, route.uses_wgmma, *each)
            if is_whole:
                yield launches.prepare_kernel(element, states, True)
                yield launches.gradients_kernel(element, route.uses_wgmma, route.width, route.stages)
