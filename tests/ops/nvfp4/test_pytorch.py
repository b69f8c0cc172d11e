"""The operations among PyTorch's machinery: compilation, autocast, graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ridgeline import nvfp4
from ridgeline.nn import NVFP4Linear
from ridgeline.ops.nvfp4 import operations
from ridgeline.ops.nvfp4.calls import DequantizeCall, GemvCall, LinearCall, QuantizeCall, RotateCall
from tests.common import assert_follows_a_side_stream
from tests.ops.nvfp4.common import gemv_operands, random_weight


def everything(device):
    """Return a function of (rows, 64) that goes through every operation."""
    weight, layer = random_weight(48, 64, device), NVFP4Linear.from_linear(torch.nn.Linear(48, 32, device=device))

    def run(x):
        packed, out = nvfp4.quantize(x, search=True), x.new_empty((48, 1, 1), dtype=torch.float16)
        vector = nvfp4.quantize(x[:1], global_scale=8)
        operands = [part[..., None] for part in (weight.codes, vector.codes, weight.scales, vector.scales)]
        nvfp4.gemv(*operands, out=out)
        products = layer(nvfp4.linear(x, weight)), nvfp4.linear(x[0], packed), nvfp4.gemv(*operands)
        return *products, out, packed.codes, packed.dequantize(x.dtype)

    return run


def test_opcheck(real_device):
    weight, x = random_weight(5, 32, real_device, per_row=True), torch.randn(2, 3, 32, device=real_device)
    parts, bias = (weight.codes, weight.scales.view(torch.uint8), weight.global_scale), torch.randn(5).to(real_device)
    for operation, call in (
        (operations.LINEAR, LinearCall(x.clone().requires_grad_(), *parts, bias.requires_grad_())),
        (operations.LINEAR, LinearCall(x[..., :5].clone().requires_grad_(), *parts, None, True)),
        (operations.GEMV, GemvCall(*(part.view(torch.uint8) for part in gemv_operands(5, 32, 2, real_device)))),
        (operations.QUANTIZE, QuantizeCall(x, None, True)),
        (operations.ROTATE, RotateCall(x, None, False, 16, x[0, 0, :16].sign())),
        (operations.DEQUANTIZE, DequantizeCall(*parts, torch.float16)),
    ):
        assert set(torch.library.opcheck(operation.registered, (False, *call)).values()) == {"SUCCESS"}


@torch.no_grad()
def test_one_compilation_serves_every_count_of_rows(real_device):
    torch.compiler.reset()
    run = everything(real_device)
    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 70, 900):
            x = torch.randn(rows, 64).to(real_device, torch.bfloat16)
            assert all(map(torch.equal, compiled(x), run(x)))


def test_gradients_when_compiled_and_when_checkpointed_under_autocast(real_device):
    torch.compiler.reset()
    layer = NVFP4Linear.from_linear(torch.nn.Linear(64, 32, device=real_device))
    x = torch.randn(3, 64, device=real_device, requires_grad=True)

    def loss(x):
        with torch.autocast(real_device.type, torch.bfloat16):
            y = layer(x)
        assert y.dtype == torch.bfloat16
        return y.float().square().sum()

    expected = torch.autograd.grad(loss(x), (x, layer.bias))
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, torch.autograd.grad(compiled(x), (x, layer.bias)), expected))
    value = checkpoint(loss, x, use_reentrant=False)
    for _ in range(2):
        assert all(map(torch.equal, torch.autograd.grad(value, (x, layer.bias), retain_graph=True), expected))


def test_results_repeat_bit_for_bit_in_any_mode(device):
    run, x = everything(device), torch.randn(9, 64, device=device)
    first = run(x)
    with torch.inference_mode():
        assert all(map(torch.equal, run(x), first))
    with ThreadPoolExecutor(1) as pool:  # a new thread has no CUDA context yet
        assert all(map(torch.equal, pool.submit(run, x).result(), first))


def test_meta_tensors():
    weight = nvfp4.quantize(torch.empty(5, 32, device="meta"))
    assert nvfp4.linear(torch.empty(2, 32, device="meta"), weight).shape == (2, 5)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 128, 2048])
def test_a_chain_of_kernels_that_start_early(rows):
    """Each kernel reads what the one before has just written, weights too, in memory that is being reused."""

    def chain(x, w, pause):
        for _ in range(4):
            weight = nvfp4.quantize(w)
            for _ in range(3):
                pause()
                x = nvfp4.linear(x, weight)
            w = w.roll(1, 0)
        return x

    x, w = torch.randn(rows, 4096).cuda().bfloat16(), (torch.randn(4096, 4096) / 64).cuda().bfloat16()
    chain(x, w, torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain(x, w, lambda: None)
    for _ in range(10):
        x.normal_(), w.normal_(std=1 / 64)
        graph.replay()
        assert torch.equal(captured, chain(x, w, torch.cuda.synchronize))


@pytest.mark.gpu
def test_a_side_stream_without_synchronising():
    assert_follows_a_side_stream(everything("cuda"), torch.randn(70, 64).cuda().half())
