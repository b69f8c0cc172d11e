"""The functions of fast-hadamard-transform, and the matrices, against SciPy and MLX."""

import importlib
import os

import pytest
import torch
from torch.nn.functional import pad

from ridgeline import hadamard
from ridgeline.compat import fast_hadamard_transform as compat

FORMS = {12: compat.hadamard_transform_12N, 20: compat.hadamard_transform_20N, 28: compat.hadamard_transform_28N}


def by_mlx(x, **options):
    mx = (importlib.import_module if os.environ.get("CI") else pytest.importorskip)("mlx.core")
    return torch.tensor(mx.hadamard_transform(mx.array(x.numpy()), **options).tolist())


@pytest.mark.parametrize(("width", "size"), [(1, 1), (3, 4), (8, 8), (137, 256), (1024, 1024)])
def test_powers_of_two_and_their_gradients_are_scipy_s(real_device, width, size):
    matrix = torch.tensor(pytest.importorskip("scipy.linalg").hadamard(size)).to(real_device)[:width, :width].double()
    x = torch.randn(2, 3, width, device=real_device, requires_grad=True)
    y, dy = compat.hadamard_transform(x), torch.randn_like(x)
    assert y.is_contiguous()
    torch.testing.assert_close(y, (x.double() @ matrix).float(), rtol=0, atol=1e-4)
    torch.testing.assert_close(compat.hadamard_transform(x, scale=0.25), y / 4)
    torch.testing.assert_close(torch.autograd.grad(y, x, dy)[0], (dy.double() @ matrix).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("order", FORMS)
@pytest.mark.parametrize(("power", "missing"), [(0, 0), (1, 0), (2, 5), (5, 0), (7, 700), (10, 0)])
def test_the_other_families_are_mlx_s(order, power, missing):
    x = torch.randn(3, (order << power) - missing)
    expected = by_mlx(pad(x, (0, missing)), scale=1.0)[:, : x.shape[1]]
    torch.testing.assert_close(FORMS[order](x), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("size", [2, 4096, 96, 5120, 14336])
def test_the_default_scale_is_mlx_s(size):
    x = torch.randn(3, size)
    torch.testing.assert_close(hadamard(x), by_mlx(x))


@pytest.mark.parametrize("order", FORMS)
def test_gradients_use_the_transpose(order):
    assert torch.autograd.gradcheck(FORMS[order], torch.randn(2 * order - 3, dtype=torch.float64, requires_grad=True))
