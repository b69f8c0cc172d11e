"""Enumerate the family's kernels."""

from itertools import product

from ridgeline.ops.attention.kernels.rotary import kernel_for
from tests.common import ELEMENTS


def kernels(exhaustive):
    for element, whole in product(ELEMENTS if exhaustive else ["bf16"], (False, True)):
        yield kernel_for(element, element, "f32", whole)
