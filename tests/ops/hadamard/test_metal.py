"""The Metal kernel's own source: on a Mac's GPU where there is one, and else in the emulator."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ridgeline
from ridgeline.ops.hadamard import matrices, portable, reference
from ridgeline.ops.hadamard.kernels import metal
from tests import emulator
from tests.common import DTYPES, assert_accurate
from tests.emulator.metal import compile_shader

SIZES = [size for size in matrices.SIZES if size <= metal.LARGEST_SIZE]


@pytest.fixture
def apple(monkeypatch, nan_filled):
    metal._library.cache_clear()
    if not torch.backends.mps.is_available():
        if emulator.COMPILER is None:
            pytest.skip("emulating the kernels needs g++ on Linux")
        monkeypatch.setattr(metal, "is_on_apple", lambda x: True)
        monkeypatch.setattr(torch.mps, "compile_shader", compile_shader)
    yield "mps" if torch.backends.mps.is_available() else "cpu"
    metal._library.cache_clear()


@pytest.fixture
def only_the_kernel(monkeypatch):
    """The check on first use is in float64, and may still take the PyTorch fallback."""
    fallback = portable.hadamard
    monkeypatch.setattr(portable, "hadamard", lambda call: fallback(call) if call.x.dtype is torch.float64 else None)


def check(device, x, signs=None, **options):
    found = ridgeline.hadamard(x.to(device), signs=None if signs is None else signs.to(device), **options)
    assert found.dtype == x.dtype
    right = (reference.hadamard(x, signs=signs, **options, dtype=dtype) for dtype in (torch.float64, x.dtype))
    assert_accurate(found.cpu(), *right)


def random_signs(count):
    return (2 * torch.randint(2, (count,)) - 1).to(torch.int8)


@pytest.mark.parametrize("size", SIZES)
def test_every_size(apple, only_the_kernel, size):
    turn = SIZES.index(size)
    x = torch.randn(4000 // size + 2, size).to(DTYPES[turn % 3])
    check(apple, x, random_signs(size) if turn % 5 < 3 else None, inverse=turn % 2 == 1)


@settings(max_examples=12)
@given(
    st.sampled_from([20, 64]), st.integers(1, 5), st.integers(1, 40), st.booleans(), st.booleans(), st.floats(0.1, 9)
)
def test_blocks_signs_scales_and_strides(apple, only_the_kernel, size, blocks, rows, inverse, by_block, scale):
    torch.manual_seed(0)
    x, signs = torch.randn(size * blocks, 2 * rows).T[1::2], random_signs(2 * size * (1 if by_block else blocks))[::2]
    check(apple, x, signs, block_size=size, inverse=inverse, scale=scale)


def test_the_backward_pass_is_the_transpose(apple, only_the_kernel):
    (x, dy), signs = torch.randn(2, 3, 56), random_signs(56)
    y = ridgeline.hadamard(x := x.to(apple).requires_grad_(), signs=signs.to(apple))
    assert_accurate(torch.autograd.grad(y, x, dy.to(apple))[0].cpu(), reference.hadamard(dy, inverse=True, signs=signs))


def test_a_nan_spoils_only_its_own_block(apple, only_the_kernel):
    x = torch.ones(5, 64).index_put_((torch.tensor(2), torch.tensor(7)), torch.tensor(torch.nan))
    assert ridgeline.hadamard(x.to(apple)).isnan().sum(1).tolist() == [0, 0, 64, 0, 0]


def test_larger_sizes_and_transforms_take_pytorch(apple, monkeypatch):
    monkeypatch.setattr(torch.mps, "compile_shader", None)
    check(apple, torch.randn(2, 10240))
    check(apple, torch.randn(0, 64))
    x = torch.randn(3, 8)
    assert_accurate(torch.func.vmap(ridgeline.hadamard)(x.to(apple)).cpu(), reference.hadamard(x))


@pytest.mark.parametrize("fault", ["wrong result", "does not run here: no bfloat"])
def test_a_kernel_that_fails_its_check_is_not_used(apple, monkeypatch, fault):
    working, state = torch.mps.compile_shader, torch.get_rng_state()

    def broken(source):
        if fault != "wrong result":
            raise SyntaxError("no bfloat")
        return working(source.replace("other - values[i]", "values[i] - other"))

    monkeypatch.setattr(torch.mps, "compile_shader", broken)
    x = torch.arange(128.0).view(2, 64)
    with pytest.raises(ridgeline.FallbackError, match=fault):
        check(apple, x)
    monkeypatch.delenv("RIDGELINE_STRICT")
    with warnings.catch_warnings(record=True) as heard:
        check(apple, x)
    assert [fault in str(each.message) for each in heard] == [True]
    assert torch.equal(torch.get_rng_state(), state)
