"""The PyTorch fallbacks' short filters on a CPU."""

import pytest
import torch

import ridgeline
from tests.common import LAYOUTS, assert_accurate, sequence

FILTERS = {"hyena_fir": lambda x, taps: ridgeline.hyena_fir(x, x, x, taps), "causal_conv1d": ridgeline.causal_conv1d}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_filter_s_gradient_stays_accurate_over_millions_of_steps(name, layout):
    x, dy = (sequence((2, 2, 2**20), "cpu", layout=layout) for _ in range(2))

    def gradient(dtype):
        taps = torch.ones(2, 4, dtype=dtype, requires_grad=True)
        return torch.autograd.grad(FILTERS[name](x.to(dtype), taps), taps, dy.to(dtype))[0]

    assert_accurate(gradient(torch.float32), gradient(torch.float64))
