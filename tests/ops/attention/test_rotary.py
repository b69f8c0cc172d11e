"""rotary against its definition, and among PyTorch's features."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from ridgeline.ops.attention import reference
from tests.common import DTYPES, assert_accurate, assert_follows_a_side_stream, assert_gradients


def operands(shape, device, dtype=torch.float32, table_batch=()):
    angles = 10 * torch.randn(*table_batch, shape[1], shape[3] // 2)
    return torch.randn(shape).to(device, dtype), angles.cos().to(device), angles.sin().to(device)


def check(*inputs):
    y = ridgeline.rotary(*inputs)
    assert y.dtype == inputs[0].dtype and y.is_contiguous()
    assert_accurate(y, reference.rotary(*inputs), reference.rotary(*inputs, y.dtype))
    assert_gradients(lambda: [ridgeline.rotary(*inputs)], lambda dtype: [reference.rotary(*inputs, dtype)], inputs)


def test_a_quarter_turn(device):
    x, zeros = torch.tensor([1.0, 2, 3, 4], device=device).view(1, 1, 1, 4), torch.zeros(1, 2, device=device)
    assert ridgeline.rotary(x, zeros, zeros + 1).flatten().tolist() == [-3, -4, 1, 2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accuracy_on_a_slice_of_a_projection(device, dtype):
    x, cos, sin = operands((2, 70, 9, 128), device, dtype)
    check(x[:, :, :6], cos, sin)


@given(sizes=st.tuples(*(st.integers(1, most) for most in (3, 90, 5, 17))), by_row=st.booleans())
def test_any_shape(device, sizes, by_row):
    torch.manual_seed(0)
    check(*operands((*sizes[:3], 2 * sizes[3]), device, table_batch=sizes[:1] if by_row else ()))


@pytest.mark.parametrize("shape", [(0, 2, 2, 4), (2, 0, 2, 4), (2, 2, 0, 4), (2, 2, 2, 0)], ids=str)
def test_empty(device, shape):
    assert ridgeline.rotary(*operands(shape, device)).shape == shape


def test_it_is_llama_s():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    x, cos, sin = operands((2, 5, 3, 8), "cpu", table_batch=(2,))
    expected = llama.apply_rotary_pos_emb(x, x, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2), unsqueeze_dim=2)[0]
    torch.testing.assert_close(ridgeline.rotary(x, cos, sin), expected)


def test_gradcheck_of_both_orders():
    leaves = [each.double().requires_grad_() for each in operands((2, 3, 2, 4), "cpu")]
    assert torch.autograd.gradcheck(ridgeline.rotary, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ridgeline.rotary, leaves)


def test_one_compilation_serves_every_length(real_device):
    torch.compiler.reset()
    compiled = torch.compile(ridgeline.rotary, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (5, 70):
            x, *tables = operands((2, length, 3, 16), real_device)
            results = [f(x.requires_grad_(), *tables) for f in (compiled, ridgeline.rotary)]
            torch.testing.assert_close(*([y, *torch.autograd.grad(y, x, x)] for y in results))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(5, 3, 8)}, r"expected \(batch, length, heads, dim\)"),
        ({"x": torch.ones(2, 5, 3, 9)}, "expected an even dim"),
        ({"cos": torch.ones(5, 8)}, r"cos has shape \(5, 8\)"),
        ({"sin": torch.ones(1, 5, 4)}, r"sin has shape \(1, 5, 4\)"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        ridgeline.rotary(**{"x": torch.ones(2, 5, 3, 8), "cos": torch.ones(5, 4), "sin": torch.ones(5, 4)} | changes)


@pytest.mark.gpu
def test_a_side_stream():
    x, *tables = operands((2, 300, 4, 128), "cuda")
    assert_follows_a_side_stream(lambda x: [ridgeline.rotary(x, *tables)], x)


@pytest.mark.gpu
def test_more_than_2_to_31_elements(large_gpu):
    x = torch.randn(1, 2**19 + 3, 32, 128, device="cuda", dtype=torch.bfloat16)
    cos, sin = torch.randn(2, x.shape[1], 64, device="cuda")
    assert torch.equal(ridgeline.rotary(x, cos, sin)[:, -3:], ridgeline.rotary(x[:, -3:], cos[-3:], sin[-3:]))
