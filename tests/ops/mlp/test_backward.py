"""Gradients, with and without recomputation, and the memory that they take."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd.graph import saved_tensors_hooks

import ridgeline
from ridgeline.bench.timing import peak_bytes
from ridgeline.ops.mlp import backward, chunks, steps
from ridgeline.runtime import device as devices
from tests.common import DTYPES, is_hopper
from tests.ops.mlp.common import ACTIVATIONS, NAMES, backward_call, check_forward, check_gradients, operands, plain
from tests.ops.nvfp4.common import shifted


@pytest.fixture
def short_halves(monkeypatch):
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 8)
    monkeypatch.setattr(chunks, "_ROW_MULTIPLE", 4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("recompute", [False, True])
def test_every_gradient(device, short_halves, dtype, recompute):
    check_gradients(operands((3, 23), 40, 431, device, dtype, bias=True), recompute=recompute)


@given(wanted=st.sets(st.sampled_from(NAMES), min_size=1), rows=st.integers(1, 40), recompute=st.booleans())
def test_any_choice_of_gradients(device, short_halves, wanted, rows, recompute):
    torch.manual_seed(0)
    check_gradients(operands(rows, 8, 24, device, bias=True), wanted=wanted, recompute=recompute)


def test_many_chunks_do_not_add_up_roundings(real_device):
    arguments = operands(4800, 32, 48, real_device, torch.bfloat16, bias=True)
    check_gradients(arguments | {"b_gate": arguments["b_gate"].float()}, recompute=True, chunk_rows=16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_few_chunks_of_large_weights_keep_the_rule(dtype):
    check_gradients(operands(8192, 2048, 2048, "cuda", dtype), recompute=True)


def test_gradients_of_any_layout_and_saved_tensors_that_have_moved(device):
    arguments = operands((2, 9), 40, 48, device, torch.bfloat16)
    check_gradients(arguments, dy=torch.ones((), device=device, dtype=torch.bfloat16).expand(2, 9, 40))
    with saved_tensors_hooks(lambda t: t.detach(), lambda t: shifted(t.contiguous())):
        check_gradients(arguments, dy=arguments["x"].mT.contiguous().mT)


@pytest.mark.parametrize("recompute", [False, True])
def test_backward_twice_changes_nothing(device, short_halves, recompute):
    arguments = {n: a.requires_grad_() for n, a in operands((2, 20), 16, 48, device, bias=True).items()}
    saved = []
    with saved_tensors_hooks(lambda t: saved.append((t.detach(), t.detach().clone())) or t.detach(), lambda t: t):
        y = ridgeline.gated_mlp(**arguments, recompute=recompute)
    y += 1  # as a residual connection may
    dy = torch.randn_like(y)
    saved.append((dy, dy.clone()))
    first, second = (torch.autograd.grad(y, list(arguments.values()), dy, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(torch.equal(*pair) for pair in saved)
    assert len(saved) == 8 + 4 * (not recompute)


def test_the_first_half_is_freed_before_the_second_is_used(real_device, short_halves, monkeypatch):
    seen, alive, step = [], [], steps.BACKWARD

    def watching(call, check):
        alive.extend(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(call.gate))
        return step(call, check)

    monkeypatch.setattr(steps, "BACKWARD", watching)
    check_gradients(operands(40, 8, 24, real_device))
    assert alive == [False]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_float64_has_derivatives_of_every_kind(activation):
    values = [a.requires_grad_() for a in operands(3, 4, 5, "cpu", torch.float64, bias=True).values()]

    def run(*values, **options):
        return ridgeline.gated_mlp(**dict(zip(NAMES, values, strict=True)), activation=activation, **options)

    assert torch.autograd.gradcheck(run, values, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *v: run(*v, recompute=True, chunk_rows=2), values, fast_mode=True)


def test_second_derivatives_fall_back_aloud(kernel_device):
    arguments = operands(3, 8, 24, kernel_device)
    y = ridgeline.gated_mlp(**arguments | {"x": (x := arguments["x"].requires_grad_())})
    with pytest.raises(ridgeline.FallbackError, match="second derivatives"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.gpu
@torch.no_grad()
def test_inference_memory_beside_a_wide_output():
    if not is_hopper(torch.device("cuda:0")):
        pytest.skip("needs Hopper")
    arguments = operands(2048, 4096, 11008, "cuda", torch.bfloat16)
    check_forward(arguments)
    runs = (lambda: ridgeline.gated_mlp(**arguments), lambda: plain(arguments, "silu", torch.bfloat16))
    own, eager = (peak_bytes(run, torch.device("cuda")) for run in runs)
    assert own <= 0.45 * eager


def test_memory_against_eager(real_device):
    rows, hidden, width = (8192, 4096, 14336) if real_device.type == "cuda" else (16384, 16, 256)
    dtype = torch.bfloat16 if real_device.type == "cuda" else torch.float32
    arguments = operands(rows, hidden, width, real_device, dtype)

    def peaks(function):
        # This gives cuBLAS its workspaces. It is small, since autograd's thread may free its gradients late.
        small = operands(64, 64, 64, real_device, dtype)
        backward_call(function, small, small["x"])
        both = peak_bytes(lambda: backward_call(function, arguments, arguments["x"]), real_device)
        return peak_bytes(lambda: function(arguments), real_device), both

    eager = peaks(lambda a: plain(a, "silu", dtype))
    own, recomputed = (peaks(lambda a, r=r: ridgeline.gated_mlp(**a, recompute=r)) for r in (False, True))
    assert own[0] <= 0.45 * eager[0]
    assert own[1] <= 0.75 * eager[1]
    assert recomputed[1] <= 0.5 * eager[1]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("device", ["portable", "emulated"], indirect=True)
def test_nothing_outlives_a_call(device, short_halves, recompute):
    """Neither a plan nor a cycle may hold the tensors that it met."""
    gc.disable()
    try:
        arguments = operands(40, 8, 24, device)
        found = backward_call(lambda a: ridgeline.gated_mlp(**a, recompute=recompute), arguments, arguments["x"])
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (*arguments.values(), *found.values())]
        assert all(storage() is not None for storage in storages)
        del arguments, found
        assert all(storage() is None for storage in storages)
    finally:
        gc.enable()


@pytest.mark.skipif(not backward._HAS_OUT_DTYPE, reason="needs PyTorch 2.8")
def test_out_dtype_is_used_only_where_pytorch_takes_it(monkeypatch):
    def widens(dtype, architecture, cuda="13.0"):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(devices, "gpu", lambda device: devices.Gpu(architecture, 40, 2**16))
        return backward._can_widen(dtype, torch.device("cuda:0"))

    assert widens(torch.bfloat16, 80) and widens(torch.float16, 75)
    assert not widens(torch.bfloat16, 75) and not widens(torch.bfloat16, 94, cuda=None)
