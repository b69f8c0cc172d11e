"""cuDNN's side of each case computes what Ridgeline's does."""

import os

import pytest
import torch

import ridgeline
from ridgeline.bench import cudnn_baselines
from ridgeline.bench.baselines import both_passes
from tests.common import LAYOUTS, sequence
from tests.ops.hyena.common import make_mixer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.environ.get("RIDGELINE_BENCH_CUDNN"), reason="needs RIDGELINE_BENCH_CUDNN"),
]
BF16 = torch.bfloat16


def assert_same(found, expected):
    assert (found.float() - expected).norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_conv(layout):
    x, dy = (sequence((2, 128, 1024), "cuda", BF16, layout) for _ in range(2))
    inputs = [x, torch.randn(128, 4).to(x), torch.randn(128).to(x)]
    assert_same(cudnn_baselines.conv(*inputs, True)(), ridgeline.causal_conv1d(*inputs, "silu"))
    expected = both_passes(lambda *given: ridgeline.causal_conv1d(*given, "silu"), inputs, dy)
    assert_same(cudnn_baselines.conv(*inputs, True, dy)()[0], expected[0])


@pytest.mark.parametrize("taps", [7, 128, 8192])
def test_fft_conv(taps):
    u, h = sequence((1, 32, 8192), "cuda", BF16), torch.randn(2, taps).cuda()
    assert_same(cudnn_baselines.fft_conv(u, h)(), ridgeline.fft_conv(u, h))


def test_block():
    mixer, z = make_mixer("fir7", 128, "cuda", BF16, groups=8), torch.randn(2, 1024, 384).to("cuda", BF16)
    y = mixer(z)
    assert_same(cudnn_baselines.block(mixer, z)()[1].mT, y)
    assert_same(cudnn_baselines.block(mixer, z, y)()[0].mT, both_passes(mixer, [z], y)[0])
