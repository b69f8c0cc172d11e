"""The transform and its module among PyTorch's machinery."""

import copy
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from ridgeline import FallbackError, hadamard, nvfp4
from ridgeline.nn import Hadamard, NVFP4Linear
from ridgeline.ops.hadamard import reference
from ridgeline.ops.hadamard.calls import HadamardCall
from ridgeline.ops.hadamard.kernels import transform
from ridgeline.ops.hadamard.operations import HADAMARD
from tests.common import assert_accurate, assert_follows_a_side_stream
from tests.ops.hadamard.common import random_signs


@pytest.mark.parametrize("inverse", [False, True])
def test_gradcheck_of_both_orders(inverse):
    x, signs = torch.randn(2, 40, dtype=torch.float64, requires_grad=True), random_signs(40, "cpu")

    def function(x):
        return hadamard(x, 0.7, block_size=20, inverse=inverse, signs=signs)

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: function(x).sin(), x)


def test_second_derivatives_stay_on_the_kernel(device):
    x, signs = torch.randn(5, 56, device=device, requires_grad=True), random_signs(56, device)

    def derivatives(function):
        (first,) = torch.autograd.grad(function(x, signs=signs).sin().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)[0]

    for found, exact in zip(derivatives(hadamard), derivatives(reference.hadamard), strict=True):
        assert_accurate(found, exact.double())


def test_a_broadcast_gradient_and_changes_in_place(real_device):
    leaf = torch.randn(3, 20, device=real_device, requires_grad=True)
    x = leaf.clone()
    y = hadamard(x, 1)
    x.zero_()  # the backward pass does not need it
    y.mul_(2).sum().backward()
    assert torch.equal(leaf.grad, reference.hadamard(torch.ones_like(x), 2, inverse=True).float())


def test_torch_func_and_forward_mode(real_device, allow_fallback):
    x, tangent = torch.randn(2, 3, 28, device=real_device)
    torch.testing.assert_close(torch.vmap(hadamard)(x), hadamard(x))
    torch.testing.assert_close(torch.func.jacrev(hadamard)(x[0]), hadamard(torch.eye(28, device=real_device)).T)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(hadamard(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(found, hadamard(tangent))


def test_float64_has_no_kernel(kernel_device):
    with pytest.raises(FallbackError, match="float64"):
        hadamard(torch.ones(4, dtype=torch.float64, device=kernel_device))


def test_opcheck(real_device):
    x = torch.randn(3, 2, 40, device=real_device, requires_grad=True)
    for call in (
        HadamardCall(x, None, None, None, False),
        HadamardCall(x, random_signs(20, real_device), 0.5, 20, True),
    ):
        assert set(torch.library.opcheck(HADAMARD.registered, (False, *call)).values()) == {"SUCCESS"}


def everything(device):
    rotate = Hadamard(160, block_size=20, random_signs=True, device=device)
    layer = NVFP4Linear.from_linear(torch.nn.Linear(160, 32, device=device), rotation=32)

    def run(x):
        return layer(hadamard(rotate(x), 0.1, inverse=True)), nvfp4.quantize(x, rotation=16).dequantize()

    return run


def test_one_compilation_serves_every_count_of_rows(real_device):
    torch.compiler.reset()
    run = everything(real_device)
    compiled = torch.compile(
        run, fullgraph=True, dynamic=True, backend="inductor" if real_device.index == 0 else "aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 70, 900):
            x = torch.randn(rows, 160, device=real_device, requires_grad=True)
            found, expected = compiled(x), run(x)
            assert all(map(torch.equal, found, expected))
            assert torch.equal(*(torch.autograd.grad(y[0].square().sum(), x)[0] for y in (found, expected)))


def test_checkpointing_under_autocast(real_device):
    x = torch.randn(3, 80, device=real_device, requires_grad=True)

    def loss(x):
        with torch.autocast(real_device.type, torch.bfloat16):
            y = hadamard(x)
        assert torch.equal(y, hadamard(x.bfloat16()))
        return y.float().square().sum()

    assert torch.equal(*(torch.autograd.grad(y, x)[0] for y in (loss(x), checkpoint(loss, x, use_reentrant=False))))


def test_meta_tensors():
    assert Hadamard(24, random_signs=True, device="meta")(torch.empty(5, 24, device="meta")).shape == (5, 24)


def test_new_counts_of_rows_and_scales_compile_nothing(kernel_device):
    x = torch.randn(200, 32).to(kernel_device, torch.bfloat16)
    hadamard(x)
    before = transform._kernel.cache_info().currsize
    for rows in range(1, 200, 1 if x.is_cuda else 40):
        hadamard(x[:rows], 1 / rows)
    assert transform._kernel.cache_info().currsize == before


def test_the_module_keeps_its_signs(real_device):
    module, x = Hadamard(80, block_size=20, random_signs=True, seed=3), torch.randn(4, 80, device=real_device)
    assert set(module.signs.tolist()) == {-1, 1}
    assert torch.equal(module.signs, Hadamard(80, random_signs=True, seed=3, device=real_device).signs.cpu())
    assert not torch.equal(Hadamard(80, random_signs=True).signs, Hadamard(80, random_signs=True).signs)
    assert repr(module) == "Hadamard(width=80, block_size=20, random_signs=True)"
    assert (list(module.state_dict()), list(Hadamard().state_dict())) == (["signs"], [])

    y = module.to(real_device, torch.bfloat16)(x)
    assert_accurate(y, reference.hadamard(x, block_size=20, signs=module.signs))
    torch.testing.assert_close(module.transposed()(y), x)
    other, file = Hadamard(80, block_size=20, random_signs=True, device=real_device), io.BytesIO()
    other.load_state_dict(module.state_dict())
    torch.save(module, file)
    for twin in (other, copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(twin(x), y)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 4096, 32768, 65536])
def test_a_chain_in_a_graph(size):
    """Each kernel starts early, and reads what the one before has just written."""

    def chain(x, pause):
        for _ in range(5):
            pause()
            x = hadamard(x)
        return x, nvfp4.quantize(x, rotation=64).codes

    x = torch.randn(2**23 // size + 1, size, device="cuda", dtype=torch.bfloat16)
    chain(x, torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain(x, lambda: None)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, chain(x, torch.cuda.synchronize)))


@pytest.mark.gpu
def test_a_side_stream_without_synchronising():
    assert_follows_a_side_stream(everything("cuda"), torch.randn(70, 160).cuda().half())
