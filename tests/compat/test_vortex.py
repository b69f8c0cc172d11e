"""compat.vortex against vortex's PyTorch path, and on a GPU against its Triton kernels."""

import importlib
import inspect

import pytest
import torch
from torch.nn.functional import conv1d

from ridgeline.compat import vortex as compat
from tests.common import LAYOUTS, assert_accurate
from tests.ops.hyena.common import random_log_poles, streams

pytestmark = pytest.mark.usefixtures("vortex")
ORIGINALS = ["hcs_depthwise_conv", "hcs_conv", "hcm_fft_conv", "hcl_fft_conv", "_hcl_compute_filter"]


def original(name):
    return getattr(importlib.import_module(f"vortex.ops.{name.lstrip('_')[:3]}_interface"), name)


@pytest.mark.parametrize("name", ORIGINALS)
def test_signatures(name):
    def outline(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert outline(getattr(compat, name)) == outline(original(name))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gated_bias", [False, True])
def test_short_filters(device, layout, gated_bias):
    from vortex.model.engine import HyenaInferenceEngine

    x1, x2, v = streams((2, 8, 300), device, layout=layout)
    weight, bias, mask = (t.to(device) for t in (torch.randn(8, 1, 7), torch.randn(8), torch.rand(2, 300) < 0.8))
    expected, _ = HyenaInferenceEngine().parallel_fir(
        *(conv1d, torch.cat([x2, x1, v], 1).cpu(), weight.cpu(), bias.cpu(), 300, (8, 1, 8, 16, 8)),
        **{"gated_bias": gated_bias, "dim_last": False, "fir_length": 7, "gate": True, "padding_mask": mask.cpu()},
    )
    assert_accurate(compat.hcs_conv(x1, x2, v, weight, bias, gated_bias=gated_bias, padding_mask=mask).cpu(), expected)
    expected = conv1d(x1.double(), weight.double(), padding=6, groups=8)[..., :300]
    assert_accurate(compat.hcs_depthwise_conv(x1, weight), expected)


@pytest.mark.parametrize("taps", [128, 300])
def test_fft_filters(device, taps):
    from vortex.model.engine import fftconv_func

    u, gate, _ = streams((2, 8, 300), device)
    k, skip = torch.randn(8, 1, taps).to(device), torch.randn(8).to(device)
    expected = fftconv_func(u.double(), k.double(), skip.double(), None)
    assert_accurate(compat.hcm_fft_conv(u, k, skip, None, groups=8), expected)
    assert_accurate(compat.hcl_fft_conv(k.transpose(0, 1), u, gate, skip, 300, 600), expected * gate)


def test_the_modal_filter_at_any_times(device):
    residues, log_poles, t = (x.to(device) for x in (torch.randn(3, 16), random_log_poles(3, 16), 9 * torch.rand(70)))
    expected = (residues.double()[..., None] * (log_poles.double()[..., None] * t).exp()).sum(1)
    assert_accurate(compat.hcl_compute_filter(residues, log_poles, t), expected)


def test_refusals():
    u, k, skip = torch.ones(1, 2, 8), torch.ones(2, 1, 8), torch.ones(2)
    with pytest.raises(NotImplementedError, match="gelu"):
        compat.hcm_fft_conv(u, k, skip, None, gelu=True)
    with pytest.raises(ValueError, match=r"weight has shape \(2, 8\)"):
        compat.hcs_depthwise_conv(u, k[:, 0])
    with pytest.raises(ValueError, match="would wrap round"):
        compat.hcl_fft_conv(u, u, u, skip, 8, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ORIGINALS)
def test_against_vortex_kernels(name):
    x1, x2, v = streams((1, 64, 512), "cuda")
    short, long, skip = (torch.randn(shape, device="cuda") for shape in ((64, 1, 7), (64, 1, 128), (64,)))
    arguments = {
        "hcs_depthwise_conv": (x1, short),
        "hcs_conv": (x1, x2, v, short, skip),
        "hcm_fft_conv": (x1, long, skip, None),
        "hcl_fft_conv": (v, x1, x2, skip, 512, 1024),
        "_hcl_compute_filter": (long[:, 0, :16], random_log_poles(64, 16).cuda(), torch.arange(512, device="cuda")),
    }[name]
    assert_accurate(getattr(compat, name)(*arguments), original(name)(*arguments).double())
