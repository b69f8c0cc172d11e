"""The accuracy rule, which every other test and the benchmark rely on."""

import math

import pytest
import torch

from ridgeline.bench import accuracy


@pytest.mark.parametrize("overflow", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("count", [1, 1000])
def test_an_overflow_of_plain_pytorch_excuses_nothing(overflow, count):
    exact = 1000 * torch.randn(1000, dtype=torch.float64)
    plain = exact.half()
    plain[:count] = overflow
    assert accuracy.measure(exact.half(), exact, plain).passes
    for wrong in (1.01 * exact.half(), torch.zeros_like(plain), plain):
        assert not accuracy.measure(wrong, exact, plain).passes


def test_a_true_value_beyond_the_dtype_excuses_nothing():
    exact = torch.tensor([1e6, 1.0], dtype=torch.float64)
    assert accuracy.measure(exact.float(), exact, exact.half()).passes
    assert not accuracy.measure(exact.half(), exact, exact.half()).passes
    assert not accuracy.measure(torch.zeros(2), exact, exact.half()).passes
