"""Enumerate the family's kernels."""

from itertools import product

from ridgeline.ops.attention import routes
from ridgeline.ops.attention.kernels import decode
from ridgeline.ops.attention.kernels.rotary import kernel_for
from tests.common import ELEMENTS


def kernels(exhaustive):
    for element, whole in product(ELEMENTS if exhaustive else ["bf16"], (False, True)):
        yield kernel_for(element, element, "f32", whole)


def decode_kernels(gpu, exhaustive):
    cases = [("bf16", 1, 128), ("bf16", 4, 128), ("bf16", 2, 256), ("f32", 4, 64)]
    for element, group, dim in product(ELEMENTS, (1, 2, 3, 4), (8, 16, 32, 64, 128, 256)) if exhaustive else cases:
        route = routes.choose(gpu, 64, 8 * group, group, dim, 4 if element == "f32" else 2, softcap := dim == 256)
        yield decode.kernel_for(route, element, softcap, ("f32", "f32", element, element))
