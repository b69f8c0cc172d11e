"""nvfp4.experts on every back end and route."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline import nvfp4
from ridgeline.ops.mlp.experts import expanded, operations, reference, router, routes
from ridgeline.ops.nvfp4.routes import GroupedGemm, choose_grouped
from tests.common import (
    DTYPES,
    GPUS,
    assert_accurate,
    assert_follows_a_side_stream,
    assert_gradients,
    is_emulated,
    is_hopper,
)
from tests.ops.nvfp4.common import exact, random_bytes, random_scales

HOPPER, ADA = GPUS[2], GPUS[1]
ROUTES = ["gemvs", "wgmma", "mma", "expanded"]


def stacked(count, outputs, inputs, device):
    global_scale = (torch.rand(count, outputs) + 0.5) / (300 * max(inputs, 1) ** 0.5)
    codes, scales = random_bytes((count, outputs, inputs // 2)), random_scales((count, outputs, inputs // 16))
    return nvfp4.NVFP4Tensor(codes, scales, global_scale).to(device)


def problem(device, dtype=torch.bfloat16, tokens=5, top_k=2, count=4, hidden=64, width=64, outputs=None, gated=True):
    """Return the positional arguments."""
    x, indices = torch.randn(tokens, hidden).to(device, dtype), torch.randint(count, (tokens, top_k)).to(device)
    gate, up = (stacked(count, width, hidden, device) for _ in range(2))
    down = stacked(count, hidden if outputs is None else outputs, width, device)
    return [x, indices, torch.rand(tokens, top_k).to(device, dtype), gate if gated else None, up, down]


def expected(arguments, activation="silu", dtype=torch.float64):
    matrices = [None if weight is None else exact(weight) for weight in arguments[3:]]
    return reference.experts(*arguments[:3], *matrices, activation, dtype)


def check(arguments, activation="silu"):
    y = nvfp4.experts(*arguments, activation)
    assert (y.dtype, y.is_contiguous()) == (arguments[0].dtype, True)
    assert_accurate(y, expected(arguments, activation), expected(arguments, activation, y.dtype))
    return y


def force(name, device, monkeypatch):
    if name == "wgmma" and not is_hopper(device):
        pytest.skip("this GPU cannot run the route")
    chosen = {"wgmma": choose_grouped(HOPPER), "mma": choose_grouped(ADA), "expanded": None}
    monkeypatch.setattr(
        routes, "choose", lambda gpu, shape, _: routes.choose_gemvs(gpu, shape) if name == "gemvs" else chosen[name]
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("gated", "activation"), [(True, "silu"), (False, "relu2")])
def test_each_route_over_partial_tiles(kernel_device, monkeypatch, route, gated, activation):
    force(route, kernel_device, monkeypatch)
    sizes = {"tokens": 3, "top_k": 3, "hidden": 768 if gated else 704, "width": 320, "outputs": 264, "gated": gated}
    check(problem(kernel_device, count=2, **sizes), activation)
    if kernel_device.type == "cuda":
        for dtype in (torch.bfloat16, torch.float16):
            check(problem(kernel_device, dtype, 700, 10, 37, 2688, 1856, gated=gated), activation)


@pytest.mark.parametrize("route", ROUTES)
def test_an_expert_gets_no_token_or_all_of_them(kernel_device, monkeypatch, guard_bands, route):
    force(route, kernel_device, monkeypatch)
    tokens = 9 if route == "gemvs" and is_emulated(kernel_device) else 260
    arguments = problem(kernel_device, tokens=tokens, count=5, outputs=8)
    arguments[1][:, 0], arguments[1][:, 1] = 2, (torch.arange(tokens) < 40) * 2 + 1
    assert torch.equal(check(arguments), nvfp4.experts(*arguments))


@pytest.mark.parametrize("route", ROUTES)
def test_an_index_that_names_no_expert_adds_nothing(kernel_device, monkeypatch, route):
    force(route, kernel_device, monkeypatch)
    arguments = problem(kernel_device, tokens=3)
    arguments[1] = torch.tensor([[-1, 4], [2**32, 3], [0, 0]], device=kernel_device)
    residual = torch.randn_like(arguments[0])
    assert not check(arguments)[0].any()
    found, plain = nvfp4.experts(*arguments, residual=residual), expected(arguments, dtype=residual.dtype)
    assert_accurate(found, expected(arguments) + residual, plain + residual)


@pytest.mark.parametrize("route", ROUTES)
def test_a_nan_stays_in_its_token(kernel_device, monkeypatch, route):
    force(route, kernel_device, monkeypatch)
    arguments = problem(kernel_device)
    arguments[0][2, 5] = torch.nan
    assert nvfp4.experts(*arguments).isnan().any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [2, 40])
def test_dtypes_and_widths_that_are_only_whole_blocks(real_device, dtype, tokens):
    check(problem(real_device, dtype, tokens, hidden=48, width=80, outputs=21), "gelu_tanh")


@given(st.data())
def test_any_sizes(real_device, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    tokens, top_k, count, outputs = (data.draw(st.integers(*span)) for span in ((0, 40), (0, 4), (1, 9), (0, 70)))
    hidden, width = (data.draw(st.sampled_from([0, 16, 64, 128])) for _ in range(2))
    dtype, gated = data.draw(st.sampled_from([torch.float32, torch.float16])), data.draw(st.booleans())
    arguments = problem(real_device, dtype, tokens, top_k, count, hidden, width, outputs, gated)
    arguments[1] = arguments[1].to(data.draw(st.sampled_from([torch.int32, torch.int64])))
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(nvfp4.experts(*arguments).double(), expected(arguments), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(), (4, 64, 1)])
def test_other_shapes_of_global_scale(device, shape):
    arguments = problem(device)
    arguments[4] = replace(arguments[4], global_scale=(torch.rand(shape, device=device) + 1) / 3000)
    check(arguments)


@pytest.mark.parametrize("gated", [True, False])
def test_gradients_over_several_chunks(real_device, monkeypatch, gated):
    monkeypatch.setattr(operations, "_CHUNK_VALUES", 20 * 2 * 64)
    for budget in ("_CPU_CHUNK_VALUES", "_GPU_CHUNK_VALUES"):
        monkeypatch.setattr(expanded, budget, 2 * 64 * 64)
    arguments = problem(real_device, torch.float32, tokens=50, gated=gated)
    arguments[1][0, 0], residual = -1, torch.randn_like(arguments[0])
    check(arguments)
    assert_gradients(
        lambda: [nvfp4.experts(*arguments, residual=residual)],
        lambda dtype: [expected(arguments, dtype=dtype) + residual],
        [arguments[0], arguments[2], residual],
    )


def test_gradcheck_to_the_second_order():
    x, indices, weights, *matrices = problem("cpu", torch.float64, tokens=2, hidden=16, width=16)

    def run(x, weights):
        return nvfp4.experts(x, indices, weights, *matrices)

    leaves = x.requires_grad_(), weights.requires_grad_()
    assert torch.autograd.gradcheck(run, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, leaves, fast_mode=True)


def test_compiles_whole_and_follows_autocast(real_device):
    compiled = torch.compile(nvfp4.experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 40):
        arguments = problem(real_device, torch.float32, tokens)
        x = arguments[0].requires_grad_()
        found, eager = (torch.autograd.grad(run(*arguments).square().sum(), x)[0] for run in (compiled, nvfp4.experts))
        assert torch.equal(found, eager)
    with torch.autocast(real_device.type, torch.bfloat16):
        y = nvfp4.experts(*arguments)
    assert torch.equal(y, nvfp4.experts(x.bfloat16(), *arguments[1:]))


@pytest.mark.gpu
@pytest.mark.parametrize("route", ROUTES)
def test_never_synchronises_and_a_graph_reads_new_routing(monkeypatch, route):
    force(route, torch.device("cuda"), monkeypatch)
    x, *rest = arguments = problem("cuda", tokens=300, count=16, hidden=256)

    def both_passes(x):
        y = nvfp4.experts(x := x.detach().requires_grad_(), *rest)
        return [y, *torch.autograd.grad(y, x, y)]

    assert_follows_a_side_stream(both_passes, x)
    nvfp4.experts(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = nvfp4.experts(*arguments)
    arguments[1].random_(3)
    graph.replay()
    assert torch.equal(y, check(arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 500])
def test_more_than_2_to_the_31_bytes_of_codes(large_gpu, tokens):
    x, indices, weights, *matrices = arguments = problem("cuda", tokens=tokens, count=2, hidden=4096, width=2048)
    parts = [(each.codes, each.scales.view(torch.uint8), each.global_scale) for each in matrices]
    repeated = [nvfp4.NVFP4Tensor(*(torch.cat([part] * 260) for part in each)) for each in parts]
    found = nvfp4.experts(x, indices + 518, weights, *repeated)
    assert_accurate(found, expected(arguments), expected(arguments, dtype=x.dtype))


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_any_count_of_tokens_draws_on_a_few_routes(gpu):
    chosen = [routes.choose(gpu, routes.Shape(tokens, 8, 128, 2048, 768, 2048, 2), 2) for tokens in range(1, 999)]
    assert (type(chosen[7]), type(chosen[-1])) == (routes.Gemvs, GroupedGemm)
    assert len(set(chosen)) <= 5
    assert chosen[-1].shared_bytes() <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("place", "change", "error", "message"),
    [
        (0, lambda x: x[None], ValueError, r"x has shape \(1, 5, 64\), expected \(tokens, hidden\)"),
        (0, lambda x: x[:, :48], ValueError, r"w_gate has shape \(4, 64, 64\), expected .* = \(4, 64, 48\)"),
        (1, lambda indices: indices.float(), TypeError, "indices has dtype torch.float32, expected int32 or int64"),
        (1, lambda indices: indices[1:], ValueError, r"indices has shape \(4, 2\)"),
        (2, lambda weights: weights[:, 0], ValueError, r"weights has shape \(5,\)"),
        (3, lambda gate: gate.dequantize(), TypeError, "w_gate must be an NVFP4Tensor"),
        (4, lambda _: nvfp4.quantize(torch.ones(64, 64)), ValueError, r"expected \(experts, outputs, inputs\)"),
        (5, lambda _: stacked(3, 64, 64, "cpu"), ValueError, r"w_down has shape \(3, 64, 64\)"),
    ],
)
def test_bad_input(place, change, error, message):
    arguments = problem("cpu")
    arguments[place] = change(arguments[place])
    with pytest.raises(error, match=message):
        nvfp4.experts(*arguments)


@pytest.mark.parametrize("renormalises", [False, True])
@pytest.mark.parametrize(
    ("count", "top_k", "dtype"), [(70, 8, torch.bfloat16), (3, 3, torch.float16), (9, 2, torch.float32)]
)
def test_the_router_takes_the_largest_shares(device, renormalises, count, top_k, dtype):
    logits = (torch.randn(count, 6) * 3 - torch.arange(6) * 9).to(device, dtype).T
    logits[0, 1:], logits[1, 0] = 0, -torch.inf  # ties, and an expert that is ruled out
    weights, indices = router.top_k(logits, top_k, renormalises)
    shares = logits.double().softmax(1)
    largest = shares.topk(top_k).values
    assert torch.equal(shares.gather(1, indices.long()), largest)
    assert all(len(row.unique()) == top_k for row in indices)
    assert_accurate(weights, largest / largest.sum(1, keepdim=True) if renormalises else largest)
