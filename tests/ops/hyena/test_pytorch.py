"""The operations among PyTorch's machinery: compilation, autocast, graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ridgeline
from ridgeline.ops.hyena import operations
from ridgeline.ops.hyena.calls import BlockCall, FftCall, FilterCall, ModalFilterCall
from tests.common import LAYOUTS, assert_accurate, sequence
from tests.ops.hyena.common import Filter, make_mixer, streams


def everything(device):
    """Return a function of three (batch, 8, length) streams that goes through every operation."""
    fir, long, modal = (Filter.make(kind, 8, 2, device) for kind in ("fir7", "fir300", "modal16"))
    mixer = make_mixer("modal16", 8, device)

    def run(x1, x2, v):
        a, state = fir(x1, x2, v, return_final_state=True)
        token = fir.step(x1[..., 0], x2[..., 0], v[..., 0], state)
        b = modal(x1, x2, v, padding_mask=x1[:, 0] > -1)
        c = ridgeline.fft_conv(x1, ridgeline.modal_filter(*modal.weights, x1.shape[2]), fir.skip, gate=x2)
        z = torch.cat([x1, x2, v], 1).mT
        d, carried = mixer(z, return_final_state=True)
        return a, token, state, b, c, d, mixer.step(z[:, 0], carried), *carried, long(x1, x2, v)

    return run


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_opcheck(real_device, training, layout):
    def leaf(*shape):
        return (-torch.rand(shape, device=real_device)).requires_grad_(training)

    x1, x2, v = (x.requires_grad_(training) for x in streams((2, 4, 40), real_device, layout=layout))
    block = BlockCall(leaf(2, 40, 12), leaf(12, 3), leaf(12), leaf(2, 5), None, leaf(4), 4, True, want_state=True)
    for operation, call in (
        (operations.FILTER, FilterCall(x1, x2, v, leaf(2, 5), leaf(2, 5), leaf(4), leaf(2, 4, 5), True)),
        (operations.BLOCK, block),
        (operations.FFT_CONV, FftCall(x1, leaf(2, 9), leaf(4), x2)),
        (operations.MODAL_FILTER, ModalFilterCall(leaf(2, 5), leaf(2, 5), 9)),
    ):
        assert set(torch.library.opcheck(operation.registered, (training, *call)).values()) == {"SUCCESS"}
    # Checkpoints are partly unwritten, so their values cannot be compared.
    training_call, utils = (
        block._replace(log_poles=leaf(2, 5)),
        ("test_schema", "test_autograd_registration", "test_faketensor"),
    )
    torch.library.opcheck(operations.TRAINING_BLOCK.registered, (training, *training_call), test_utils=utils)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_compilation_serves_every_length(real_device, layout):
    torch.compiler.reset()
    run = everything(real_device)
    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length in ((3, 50), (5, 333)):
            inputs = streams((batch, 8, length), real_device, layout=layout)
            for found, expected in zip(compiled(*inputs), run(*inputs), strict=True):
                assert_accurate(found, expected.double())


def test_compiled_gradients(real_device):
    torch.compiler.reset()
    run, inputs = everything(real_device), [x.requires_grad_() for x in streams((2, 8, 50), real_device)]

    def loss(*streams):
        return sum(result.square().sum() for result in run(*streams))

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for found, expected in zip(*(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss)), strict=True):
        assert_accurate(found, expected.double())


def test_autocast_narrows_activations_and_nothing_else(device):
    run, inputs = everything(device), streams((2, 8, 50), device)
    expected = run(*(x.bfloat16() for x in inputs))
    with torch.autocast(device.type, torch.bfloat16):
        found = run(inputs[0].bfloat16(), *inputs[1:])
    assert [t.dtype for t in found] == [t.dtype for t in expected]
    assert all(map(torch.equal, found, expected))


def test_results_repeat_bit_for_bit_in_any_mode(device):
    run, inputs = everything(device), streams((2, 8, 3000), device)
    first = run(*inputs)
    with torch.inference_mode():
        assert all(map(torch.equal, run(*inputs), first))
    with ThreadPoolExecutor(1) as pool:  # a new thread has no CUDA context yet
        assert all(map(torch.equal, pool.submit(run, *inputs).result(), first))


def test_meta_tensors():
    y, state = Filter.make("modal16", 8, 2, "meta")(*streams((2, 8, 50), "meta"), return_final_state=True)
    assert (y.shape, state.shape) == ((2, 8, 50), (2, 8, 16))


def test_a_plan_follows_new_addresses_and_alignments(kernel_device):
    inner, base = Filter.make("fir7", 4, 2, kernel_device), sequence((3, 4, 1024), kernel_device)
    for offsets in ((0, 0, 0), (1, 1, 1), (0, 3, 8)):
        inner.check(*(base[i : i + 1, :, offset : offset + 1000] for i, offset in enumerate(offsets)))


def backward_call(run):
    def both_passes(*streams):
        leaves = [x.detach().requires_grad_() for x in streams]
        results = run(*leaves)
        return *(result.detach() for result in results), *torch.autograd.grad(
            results, leaves, [x.detach() for x in results]
        )

    return both_passes


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wrap", [lambda run: run, backward_call], ids=["forward", "both"])
def test_graph_replay_on_new_input(layout, wrap):
    run, inputs = wrap(everything("cuda")), streams((2, 8, 5000), "cuda", torch.bfloat16, layout)
    run(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(*inputs)
    for x in inputs:
        x.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, run(*inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda run: run, backward_call], ids=["forward", "both"])
def test_a_side_stream_without_synchronising(wrap):
    run, inputs = wrap(everything("cuda")), streams((1, 8, 5000), "cuda")
    packed, bounds = Filter.make("modal16", 8, 2, "cuda"), torch.tensor([0, 7, 5000], device="cuda")
    expected = (*run(*inputs), packed(*inputs, cu_seqlens=bounds))
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a kernel on the wrong stream would overtake the copies
            for target, source in zip(late, inputs, strict=True):
                target.copy_(source)
            found = (*run(*late), packed(*late, cu_seqlens=bounds))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))
