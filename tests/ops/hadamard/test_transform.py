"""The transform's values, on every back end."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline import hadamard
from ridgeline.ops.hadamard import matrices, reference, routes
from ridgeline.runtime import device as devices
from tests.common import DTYPES, KIB
from tests.ops.hadamard.common import check, random_signs

F32, F16, BF16 = DTYPES
SIZES = matrices.SIZES
# One for each way of dividing the butterflies, since every kernel takes the emulator a second to build.
STRUCTURES = [(1, BF16), (2, F16), (32, BF16), (64, F32), (4096, F16), (8192, F32), (32768, BF16), (65536, BF16)]
STRUCTURES += [(12, BF16), (56, F32), (320, F16), (896, BF16), (2560, F32), (14336, BF16), (40960, F32)]


def rows_for(size):
    """Enough for several tiles, and a part of one."""
    return 3 + 20000 // size


def check_options(size, dtype, device):
    x = torch.randn(rows_for(size), 2 * size + 16).to(device, dtype)
    check(x[:, 8:-8], 0.3, block_size=size, signs=random_signs(2 * size, device, F32))
    check(x[:, :size].contiguous(), inverse=True, signs=random_signs(size, device))


@pytest.mark.parametrize(("size", "dtype"), STRUCTURES)
def test_each_structure(kernel_device, request, size, dtype):
    if size > 1:  # which is a plain product
        request.getfixturevalue("guard_bands")
    check(torch.randn(rows_for(size), size).to(kernel_device, dtype))


@pytest.mark.parametrize(("size", "dtype"), [(1, F16), (20, BF16), (1024, F32), (7168, BF16), (57344, F16)])
def test_signs_gaps_and_the_inverse(kernel_device, guard_bands, size, dtype):
    check_options(size, dtype, kernel_device)


@pytest.mark.parametrize("size", SIZES)
def test_every_size_on_the_pytorch_fallback(size):
    x = torch.randn(1 + 2000 // size, size).to(DTYPES[SIZES.index(size) % 3])
    check(x, inverse=size % 3 == 1, signs=random_signs(size, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", SIZES)
def test_every_size_on_the_gpu(nan_filled, guard_bands, size, dtype):
    check(torch.randn(3 + 9 * 2**20 // size, size, device="cuda", dtype=dtype))
    check_options(size, dtype, "cuda")


@pytest.mark.parametrize("size", [1, 2, 12, 20, 28, 56, 64])
def test_the_identity_gives_the_matrix(real_device, size):
    linalg = pytest.importorskip("scipy.linalg")
    order = next((order for order in (12, 20, 28) if size % order == 0), 1)
    matrix = torch.tensor(matrices.core(order)).kron(torch.tensor(linalg.hadamard(size // order))).float()
    identity = torch.eye(size, device=real_device)
    assert torch.equal(matrix @ matrix.T, size * torch.eye(size))
    assert torch.equal(hadamard(identity, 1).cpu(), matrix.T)
    assert torch.equal(hadamard(identity, 1, inverse=True).cpu(), matrix)


def test_float16_does_not_overflow_before_the_scale(device):
    y = hadamard(torch.full((4096,), 32, dtype=F16, device=device), 1 / 64)
    assert y.tolist() == [2048] + [0] * 4095


@pytest.mark.parametrize(("size", "dtype"), [(32, BF16), (64, F32), (12, BF16), (56, F32), (65536, BF16)])
def test_the_wide_ranges_do_not_either(device, size, dtype):
    """The sums pass the largest float32, and the results do not."""
    row = reference.hadamard(torch.eye(1, size), 2.0**127, inverse=True).to(device, dtype)
    assert hadamard(row, 1 / size)[0].tolist() == pytest.approx([2.0**127] + [0] * (size - 1), rel=1e-6)
    check(torch.randn(3, size).to(device, dtype) * 1e-30)


@pytest.mark.parametrize(("size", "dtype"), [(2, F16), (32, BF16), (12, BF16)])
def test_a_nan_or_an_infinity_stays_in_its_block(device, size, dtype):
    x = torch.randn(50, size).to(device, dtype)
    x[3, 1], x[17, 0] = torch.nan, torch.inf
    y = hadamard(x.flatten(), block_size=size).view_as(x)
    assert y[3].isnan().all()
    assert y[17].isinf().all()
    assert y.isfinite().sum() == 48 * size


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.int8, torch.int16, torch.int32, torch.int64])
def test_signs_of_any_dtype_and_stride(device, dtype):
    x, signs = torch.randn(5, 64).to(device, BF16), random_signs(129, device, dtype)
    for view in (signs[:64], signs[1:65], signs[1::2]):
        assert torch.equal(hadamard(x, block_size=32, signs=view), hadamard(x * view.to(BF16), block_size=32))


@given(data=st.data())
def test_any_shape_and_strides(device, data):
    size, dtype = data.draw(st.sampled_from([(32, BF16), (12, BF16), (64, F32)]))
    shape = [*data.draw(st.lists(st.integers(0, 5), max_size=3)), size * data.draw(st.integers(0, 3))]
    steps = [data.draw(st.sampled_from([1, 1, 2])) for _ in shape]
    margins = [data.draw(st.sampled_from([0, 0, 1, 8])) for _ in shape]
    order = data.draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    base = torch.randn([shape[i] * steps[i] + margins[i] for i in order]).to(device, dtype)
    x = base.permute(torch.tensor(order).argsort().tolist())[tuple(map(slice, margins, [None] * 4, steps))]
    x = x.expand(2, *shape) if data.draw(st.booleans()) else x
    scale = data.draw(st.sampled_from([None, 1, 0, -2.5]))
    assert torch.equal(hadamard(x, scale, block_size=size), check(x.contiguous(), scale, block_size=size))


def test_a_width_of_zero(device):
    assert hadamard(torch.ones(3, 0, device=device)).shape == (3, 0)


def test_chunks_of_two_passes_keep_their_place_in_rows_and_signs(kernel_device, monkeypatch, guard_bands):
    monkeypatch.setattr(routes, "chunk", lambda size: 2 * size)
    x = torch.randn(2, 3 * 57344 + 16).to(kernel_device, F16)[:, 16:]
    check(x, block_size=57344, signs=random_signs(3 * 57344, kernel_device, F32))
    check(x[0], block_size=57344, inverse=True, signs=random_signs(3 * 57344, kernel_device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [20480, 24576, 28672, 32768])
def test_the_routes_of_a_gpu_with_little_shared_memory(monkeypatch, size, dtype):
    small = dataclasses.replace(devices.gpu(torch.device("cuda:0")), shared_bytes=99 * KIB)
    monkeypatch.setattr(devices, "gpu", lambda device: small)
    check(torch.randn(300, size, device="cuda", dtype=dtype))
    check_options(size, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8193, 20004, 65540])
@pytest.mark.parametrize(("size", "dtype"), [(128, F16), (28, BF16), (4096, BF16), (3072, F32)])
def test_many_rows_twenty_times(rows, size, dtype):
    x = torch.randn(rows, size, device="cuda", dtype=dtype)
    first = hadamard(x)
    for part, found in zip(x.split(4096), first.split(4096), strict=True):
        exact = reference.hadamard(part)
        assert ((found - exact).norm(dim=1) <= 4 * torch.finfo(dtype).eps * exact.norm(dim=1)).all()
    assert all(torch.equal(hadamard(x), first) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 28672, 65536])
def test_more_than_two_billion_values(large_gpu, size):
    x = torch.empty(2**31 // size + 70, size + 8, device="cuda", dtype=BF16).normal_()[:, :size]
    signs = random_signs(size, "cuda")
    for source in (x, x.contiguous()):
        assert torch.equal(hadamard(source, signs=signs)[-80:], check(source[-80:], signs=signs))
