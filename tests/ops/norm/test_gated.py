"""gated_rms_norm on every back end, against the float64 definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from ridgeline.ops.norm import reference
from tests.common import assert_accurate, assert_follows_a_side_stream, assert_gradients


def inputs(device, dtype, rows, width):
    x, z = torch.randn(*rows, 2 * width).to(device, dtype).split([width, width], -1)
    return x, z, torch.randn(width, device=device)


def check(operands, **options):
    def run():
        return [ridgeline.gated_rms_norm(*operands, **options)]

    def right(dtype):
        return [reference.gated_rms_norm(*operands, **options, dtype=dtype)]

    assert_accurate(*run(), *right(torch.float64), *right(operands[0].dtype))
    return assert_gradients(run, right, operands)


@pytest.mark.parametrize(
    ("dtype", "width", "group_size", "norm_before_gate"),
    [(torch.bfloat16, 3072, 1024, False), (torch.float32, 60, 20, True), (torch.float16, 128, None, True)],
)
def test_both_passes(device, dtype, width, group_size, norm_before_gate):
    check(inputs(device, dtype, (3, 23), width), group_size=group_size, norm_before_gate=norm_before_gate)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "group_size"), [(8192, None), (5120, None), (16384, 2048), (4093, None)])
def test_the_widths_of_models(width, group_size):
    operands, found = inputs("cuda", torch.bfloat16, (1500,), width), []
    for _ in range(2):
        torch.manual_seed(1)
        found.append(check(operands, group_size=group_size))
    assert all(map(torch.equal, *found))
    with torch.no_grad():
        run = lambda x: [ridgeline.gated_rms_norm(x, *operands[1:], group_size=group_size)]  # noqa: E731
        assert_follows_a_side_stream(run, operands[0])


@given(st.integers(0, 3), st.integers(0, 3), st.integers(2, 40), st.booleans())
def test_any_sizes(real_device, rows, groups, size, norm_before_gate):
    torch.manual_seed(0)
    check(
        inputs(real_device, torch.float32, (rows,), groups * size),
        eps=0.1,
        group_size=size,
        norm_before_gate=norm_before_gate,
    )


@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_gradcheck_and_compile(norm_before_gate):
    def run(*operands):
        return ridgeline.gated_rms_norm(*operands, group_size=3, norm_before_gate=norm_before_gate)

    operands = [x.double().requires_grad_() for x in inputs("cpu", torch.float32, (2,), 6)]
    assert torch.autograd.gradcheck(run, operands) and torch.autograd.gradgradcheck(run, operands)
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(each(*operands).sum(), operands) for each in (compiled, run)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"z": None}, TypeError, "z must be a tensor"),
        ({"z": torch.ones(1, 6)}, ValueError, "z has shape"),
        ({"weight": torch.ones(3)}, ValueError, "weight has shape"),
        ({"group_size": 4}, ValueError, "group_size is 4, expected a divisor of the width, 6"),
        ({"eps": -1}, ValueError, "eps is -1"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        ridgeline.gated_rms_norm(**{"x": torch.ones(2, 6), "z": torch.ones(2, 6), "weight": torch.ones(6)} | changes)
