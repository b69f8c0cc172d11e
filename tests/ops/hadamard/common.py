"""Inputs and the comparison with the reference."""

import torch

import ridgeline
from ridgeline.ops.hadamard import reference
from tests.common import assert_accurate


def random_signs(count, device, dtype=torch.int8):
    return (2 * torch.randint(2, (count,)) - 1).to(device, dtype)


def check(x, scale=None, **options):
    """The result must be as close to float64 as float32 butterflies that are rounded once."""
    before, y = x.clone(), ridgeline.hadamard(x, scale, **options)
    assert (y.dtype, y.shape, y.is_contiguous()) == (x.dtype, x.shape, True)
    assert torch.equal(x, before)
    exact, plain = (reference.hadamard(x, scale, **options, dtype=dtype) for dtype in (torch.float64, x.dtype))
    assert_accurate(y, exact, plain)
    # Stricter than the library's rule, which would allow a second rounding to 16 bits.
    slack = 1.02 if x.itemsize == 2 else 3
    assert (y - exact).norm() <= slack * (plain - exact).norm() + 1e-7 * exact.norm()
    return y
