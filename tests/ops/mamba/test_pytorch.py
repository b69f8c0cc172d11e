"""The operations among PyTorch's machinery: autograd's corners, compilation, autocast, graphs and streams."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import ridgeline
from ridgeline.ops.mamba import operations
from ridgeline.ops.mamba.calls import ConvBackwardCall, ConvCall, ScanBackwardCall, ScanCall
from tests.common import LAYOUTS, assert_accurate, sequence
from tests.ops.mamba.common import conv_inputs, definition, operation, scan_inputs, without


def everything(device):
    """Return parameters, and a function of a (batch, 16, length) input that goes through every operation."""
    scan, conv = scan_inputs((1, 16, 1), device), conv_inputs((1, 16, 1), device)
    parameters = A, D, bias, weight = scan["A"], scan["D"], scan["delta_bias"], conv["weight"]

    def run(x, cu_seqlens=None):
        options = {"return_final_state": True, "cu_seqlens": cu_seqlens}
        u, history = ridgeline.causal_conv1d(x, weight, D, "silu", **options)
        y, state = ridgeline.selective_scan(u, x, A, x, u, D, x, bias, True, **options)
        last = x[:1, :, 0].expand(len(state), -1)
        token = ridgeline.causal_conv1d_step(last, weight, D, "silu", state=history)
        return (
            y,
            ridgeline.selective_scan_step(token, last, A, last, token, D, last, bias, True, state=state),
            state,
            history,
        )

    return parameters, run


def trained(run, x, parameters):
    leaves = [x.requires_grad_(), *(parameter.requires_grad_() for parameter in parameters)]
    results = run(x)
    gradients = torch.autograd.grad(sum(result.float().square().sum() for result in results), leaves)
    return [*(result.detach() for result in results), *gradients]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_opcheck(real_device, training, layout):
    def leaves(inputs):
        return [x.requires_grad_(training) if torch.is_tensor(x) else bool(x) for x in inputs.values()]

    shape = (2, 4, 70)
    scan, conv = (
        leaves(scan_inputs(shape, real_device, layout=layout)),
        leaves(conv_inputs(shape, real_device, layout=layout)),
    )
    calls = [
        (operations.TRAINING_SCAN if training else operations.SCAN, ScanCall(*scan, True)),
        (operations.CONV, ConvCall(*conv, True)),
    ]
    if not training:
        tokens = [x[..., 0] if torch.is_tensor(x) and x.shape[-1] == shape[2] else x for x in (*scan, *conv)]
        dy, checkpoints = torch.randn_like(scan[0]), operations.TRAINING_SCAN.registered(False, *ScanCall(*scan))[1]
        calls += [
            (operations.SCAN_STEP, ScanCall(*tokens[: len(scan)], True)),
            (operations.CONV_STEP, ConvCall(*tokens[len(scan) :], True)),
            (operations.SCAN_BACKWARD, ScanBackwardCall(*ScanCall(*scan), dy, checkpoints=checkpoints)),
            (operations.CONV_BACKWARD, ConvBackwardCall(*ConvCall(*conv), dy)),
        ]
    for each, call in calls:
        assert set(torch.library.opcheck(each.registered, (False, *call)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("training", "layout"), [(False, "time_contiguous"), (True, "channel_last")])
def test_one_compilation_serves_every_length(real_device, training, layout):
    torch.compiler.reset()
    parameters, run = everything(real_device)
    backend = "inductor" if real_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length in ((3, 50), (5, 333), (2, 100)):
            x = sequence((batch, 16, length), real_device, layout=layout)
            found, expected = (trained(f, x, parameters) if training else f(x) for f in (compiled, run))
            for a, b in zip(found, expected, strict=True):
                assert_accurate(a, b.double())


@pytest.mark.parametrize("make", [scan_inputs, conv_inputs])
@pytest.mark.parametrize("bounds", [None, [0, 3, 3, 40]], ids=["plain", "packed"])
def test_gradcheck_to_second_order_and_forward_mode(make, bounds):
    inputs = make((1, 2, 40), "cpu", sequences=bounds and 3, **({"states": 2} if make is scan_inputs else {}))
    leaves = {name: x.double().requires_grad_() for name, x in inputs.items() if torch.is_tensor(x)}
    options = {"return_final_state": True, "cu_seqlens": bounds and torch.tensor(bounds)}

    def run(*values):
        return operation(inputs)(**inputs | dict(zip(leaves, values, strict=True)), **options)

    assert torch.autograd.gradcheck(run, tuple(leaves.values()), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, tuple(leaves.values()), fast_mode=True)


def test_a_scan_that_was_traced_without_gradients_still_has_them(device):
    inputs = scan_inputs((1, 16, 150), device)
    with torch.no_grad():
        traced = make_fx(lambda delta: ridgeline.selective_scan(**inputs | {"delta": delta}))(inputs["delta"])
    delta = inputs["delta"].requires_grad_()
    found, expected = (
        torch.autograd.grad(y.square().sum(), delta)[0] for y in (traced(delta), ridgeline.selective_scan(**inputs))
    )
    assert torch.equal(found, expected)


def test_second_derivatives_are_a_visible_fallback(kernel_device, monkeypatch):
    inputs = scan_inputs((1, 16, 150), kernel_device)
    delta = inputs["delta"].requires_grad_()

    def curvature(y):
        (slope,) = torch.autograd.grad(y.square().sum(), delta, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), delta)[0]

    with pytest.raises(ridgeline.FallbackError, match="second derivatives"):
        curvature(ridgeline.selective_scan(**inputs))
    monkeypatch.delenv("RIDGELINE_STRICT")
    monkeypatch.setattr("ridgeline.runtime.dispatch._warned", set())
    with pytest.warns(ridgeline.FallbackWarning):
        assert_accurate(curvature(ridgeline.selective_scan(**inputs)), curvature(definition(inputs, torch.float64)[0]))


def test_batched_gradients_of_an_ordinary_call():
    inputs = scan_inputs((1, 4, 70), "cpu")
    u = inputs["u"].requires_grad_()
    y, weights = ridgeline.selective_scan(**inputs), torch.randn(3, 1, 4, 70)
    (found,) = torch.vmap(lambda weight: torch.autograd.grad(y, u, weight, retain_graph=True))(weights)
    assert_accurate(found[2], torch.autograd.grad(y, u, weights[2])[0].double())


def test_vmap():
    inputs, states = without(scan_inputs((2, 4, 9), "cpu"), "initial_state"), torch.randn(3, 2, 4, 16)
    found = torch.vmap(lambda state: ridgeline.selective_scan(**inputs, initial_state=state))(states)
    assert_accurate(found[2], definition(inputs | {"initial_state": states[2]}, torch.float64)[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(device, reentrant):
    (_, run), x = everything(device), sequence((2, 16, 150), device, layout="channel_last").requires_grad_()
    gradients = []
    for function in (run, lambda x: checkpoint(run, x, use_reentrant=reentrant)):
        with torch.autocast(device.type, torch.bfloat16):
            y, _, state, _ = function(x)
        assert (y.dtype, state.dtype) == (torch.bfloat16, torch.float32)
        y.float().square().sum().backward()
        gradients.append(x.grad)
        x.grad = None
    assert torch.equal(*gradients)


def test_backward_twice_and_under_saved_tensor_hooks(device):
    (_, run), x = everything(device), sequence((2, 16, 150), device).requires_grad_()
    with torch.autograd.graph.save_on_cpu():
        loss = run(x)[0].square().sum()
        assert torch.equal(*(torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)))


def test_changing_a_saved_input_raises(device):
    inputs = scan_inputs((1, 16, 9), device)
    y = ridgeline.selective_scan(**inputs | {"u": inputs["u"].requires_grad_()})
    inputs["initial_state"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_meta_tensors():
    y, _, state, history = everything("meta")[1](sequence((2, 16, 50), "meta"))
    assert (y.shape, state.shape, history.shape) == ((2, 16, 50), (2, 16, 16), (2, 16, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_graph_replay_of_both_passes_on_new_input(layout):
    (parameters, run), x = everything("cuda"), sequence((2, 16, 5000), "cuda", torch.bfloat16, layout)
    trained(run, x, parameters)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = trained(run, x, parameters)
    x.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, captured, trained(run, x, parameters)))


@pytest.mark.gpu
def test_a_side_stream_without_synchronising():
    (parameters, run), x = everything("cuda"), sequence((1, 16, 5000), "cuda")
    late, bounds = torch.zeros_like(x), torch.tensor([0, 7, 5000], device="cuda")
    expected = trained(lambda x: run(x, bounds), x, parameters)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a kernel on the wrong stream would overtake the copy
            found = trained(lambda x: run(x, bounds), late.copy_(x.detach()), parameters)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))
