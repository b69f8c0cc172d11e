"""Results on every shape, layout and dtype."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from ridgeline import nvfp4
from ridgeline.bench.timing import peak_bytes
from ridgeline.ops.mlp import chunks, reference
from tests.common import DTYPES
from tests.ops.mlp.common import ACTIVATIONS, NAMES, backward_call, check_forward, check_gradients, operands, plain
from tests.ops.nvfp4.common import shifted


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_their_slopes_over_their_whole_range(device, activation):
    x = torch.cat([torch.linspace(-12, 12, 193), torch.tensor([-1e4, -100, -1e-6, 1e-6, 100, 1e4])])[:, None]
    x = torch.cat([x, torch.ones_like(x)], 1).to(device).requires_grad_()
    gate, up = torch.eye(2, device=device).split(1)
    y = ridgeline.gated_mlp(x, gate, up, torch.ones(1, 1, device=device), activation)
    (dx,) = torch.autograd.grad(y.sum(), x)
    exact = x.detach()[:, 0].double().requires_grad_()
    right = reference.ACTIVATIONS[activation](exact * 1)
    torch.testing.assert_close(y[:, 0].double(), right, rtol=2e-6, atol=1e-6)
    torch.testing.assert_close(dx[:, 0].double(), torch.autograd.grad(right.sum(), exact)[0], rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(("activation", "right"), [("gelu", -0.00404969), ("gelu_tanh", -0.00363739)])
def test_the_two_gelus_differ(device, activation, right):
    one = torch.ones(1, 1, device=device)
    assert ridgeline.gated_mlp(one, -3 * one, one, one, activation).item() == pytest.approx(right, abs=2e-7)


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_nan_stays_in_its_row(device, activation):
    arguments = operands(20, 64, 64, device, torch.bfloat16)
    arguments["x"][3, 5] = math.nan
    nan = ridgeline.gated_mlp(**arguments, activation=activation).isnan().cpu()
    assert torch.equal(nan, (torch.arange(20) == 3)[:, None].expand(20, 64))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [(), (3, 11)], ids=str)
def test_an_odd_width_with_biases(device, dtype, rows):
    check_forward(operands(rows, 72, 431, device, dtype, bias=True, outputs=100))


@pytest.mark.parametrize("rows", [1, 20])
def test_values_are_rounded_where_pytorch_rounds_them(device, rows):
    arguments = operands(rows, 64, 64, device, torch.bfloat16)
    dy = torch.randn_like(arguments["x"])
    found = backward_call(lambda a: ridgeline.gated_mlp(**a), arguments, dy, NAMES[1:])
    usual = backward_call(lambda a: plain(a, "silu", torch.bfloat16), arguments, dy, NAMES[1:])
    for name, result in found.items():
        assert (result != usual[name]).float().mean() < 0.1, name


@pytest.mark.parametrize("rows", [1, 20])
def test_a_bias_that_cancels_most_of_a_product(device, rows):
    arguments = operands(rows, 64, 64, device, torch.bfloat16, bias=True)
    arguments["x"][:, 0], arguments["w_gate"][:, 0] = 1, 256
    check_forward(arguments | {"b_gate": torch.full_like(arguments["b_gate"], -256)})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_sizes_of_real_models(dtype, activation):
    for rows in (1, 16, 300, 4500):
        arguments = operands(rows, 1024, 3072, "cuda", dtype, bias=rows == 300)
        assert torch.equal(check_forward(arguments, activation), check_forward(arguments, activation))
        first, second = (check_gradients(arguments, activation, dy=arguments["x"].flip(1)) for _ in range(2))
        assert all(map(torch.equal, first.values(), second.values()))


@pytest.mark.parametrize(
    "sizes", [(0, 8, 16, 8), ((2, 0), 8, 16, 8), (3, 0, 16, 8), (3, 8, 0, 8), (3, 8, 16, 0)], ids=str
)
@pytest.mark.parametrize("recompute", [False, True])
def test_empty_axes(device, sizes, recompute):
    arguments = operands(*sizes[:3], device, bias=True, outputs=sizes[3])
    check_forward(arguments)
    check_gradients(arguments, recompute=recompute)


LAYOUTS = {
    "dense": lambda t: t,
    "shifted": shifted,
    "a chunk": lambda t: torch.cat([t, t], -1).chunk(2, -1)[1],
    "padded": lambda t: torch.nn.functional.pad(t, (0, 3))[..., : t.shape[-1]],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda t: t[:1].expand(t.shape),
}


@given(
    rows=st.sampled_from([(1, 7), (3, 4), (2, 20)]),
    hidden=st.sampled_from([40, 67, 136]),
    width=st.sampled_from([48, 77, 72]),
    layouts=st.lists(st.sampled_from([*LAYOUTS, "dense", "dense"]), min_size=7, max_size=7),
    chunk_rows=st.sampled_from([None, 5, 17]),
)
def test_any_strides_and_offsets(device, rows, hidden, width, layouts, chunk_rows):
    torch.manual_seed(0)
    arguments = operands(rows, hidden, width, device, torch.bfloat16, bias=True)
    arguments["b_up"] = arguments["b_up"].float()
    check_forward({n: LAYOUTS[how](arguments[n]) for n, how in zip(NAMES, layouts, strict=True)}, chunk_rows=chunk_rows)


def test_one_plan_serves_every_address(device):
    arguments = operands(20, 64, 64, device, torch.bfloat16)
    for name in ("x", *NAMES[:4]):
        check_forward(arguments | {name: shifted(arguments[name], 8)})
        check_forward(arguments | {name: shifted(arguments[name])})


@pytest.mark.parametrize("rows", [1, 7, 70])
@pytest.mark.parametrize("packed", [NAMES[1:4], NAMES[1:3], ("w_up", "w_down")], ids=" ".join)
def test_nvfp4_weights_have_scales_of_their_own(device, rows, packed):
    arguments = operands(rows, 256, 272, device, torch.bfloat16, bias=True)
    arguments |= {"w_gate": 3 * arguments["w_gate"], "w_up": arguments["w_up"] / 50, "b_up": arguments["b_up"] / 50}
    per_row = {"w_up": arguments["w_up"].abs().amax(1).float() / 2688}
    arguments |= {name: nvfp4.quantize(arguments[name], global_scale=per_row.get(name)) for name in packed}
    check_forward(arguments)
    check_gradients(arguments, recompute=rows == 7)


@given(rows=st.integers(0, 10**5), most=st.integers(1, 10**5), inputs=st.integers(0, 10**4))
def test_chunks_cover_the_rows_once(rows, most, inputs):
    parts, halves = chunks.split(rows, most), chunks.halves(rows, inputs)
    assert max(part.stop - part.start for part in parts) <= most
    assert len(halves) <= 2
    for each in (parts, halves):
        assert [0, *(part.stop for part in each)] == [*(part.start for part in each), rows]


@torch.no_grad()
def test_memory_stays_bounded_on_long_input(real_device):
    arguments = operands(8192, 8, 512, real_device)
    run = lambda: ridgeline.gated_mlp(**arguments, chunk_rows=256)  # noqa: E731
    run()
    assert peak_bytes(run, real_device) < 8192 * 512 * 4 / 4


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2048])
@torch.no_grad()
def test_weights_are_not_copied(rows):
    arguments = operands(rows, 4096, 4096, "cuda", torch.bfloat16)
    for layout in ("dense", "shifted", "a chunk", "transposed"):
        laid = arguments | {name: LAYOUTS[layout](arguments[name]) for name in NAMES[1:4]}
        check_forward(laid)
        peak = peak_bytes(lambda laid=laid: ridgeline.gated_mlp(**laid), torch.device("cuda"))
        assert peak <= 2 * arguments["x"].nbytes + 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("dense", [True, False], ids=["fused", "cuBLAS"])
def test_more_than_2_to_31_intermediate_values(large_gpu, dense):
    arguments = operands(58256, 64, 36864, "cuda", torch.bfloat16)
    if not dense:
        arguments |= {name: LAYOUTS["transposed"](arguments[name]) for name in NAMES[1:4]}
    last = arguments | {"x": arguments["x"][-300:].clone().requires_grad_()}
    right = plain(last, "silu", torch.float64)
    (right_dx,) = torch.autograd.grad(right, last["x"], torch.ones_like(right))
    x = arguments["x"].requires_grad_()
    for options in ({}, {"recompute": True}, {"recompute": True, "chunk_rows": 58256}):
        y = ridgeline.gated_mlp(**arguments, **options)
        (dx,) = torch.autograd.grad(y.sum(), x)
        for found, exact in ((y, right), (dx, right_dx)):
            assert (found[-300:] - exact).norm() < 0.01 * exact.norm()
