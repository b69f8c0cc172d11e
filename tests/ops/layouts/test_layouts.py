"""No operand's strides, offset, broadcasting or dtype may change a result or a gradient.

The oracle is the same call on contiguous float64 copies on the CPU, which other tests hold to the references.
A case that fails is drawn again from its name and its seed, whatever ran before it.
"""

import inspect
import os
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ridgeline
from ridgeline import nvfp4
from ridgeline.ops.hyena import fft_routes
from ridgeline.runtime import device as devices
from ridgeline.runtime import driver, launch
from ridgeline.runtime.device import Gpu
from tests import emulator
from tests.common import assert_accurate, forget_plans, skip_without_fp8
from tests.conftest import back_end
from tests.ops.layouts.cases import CASES
from tests.ops.layouts.drawing import Draw

GPU_SEEDS, SEEDS_OF_A_TEST = int(os.environ.get("RIDGELINE_TEST_LAYOUTS", "120")), 10
# Of a result's largest value. These look for misplaced values; the accuracy rule has tests of its own.
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 2e-4}
FEW_VALUES = 32


def memory_of(tensor):
    """Return all the bytes of its allocation."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def plain_copy(case, name):
    operand = case.operands[name]
    if operand is None:
        return None
    copy = operand.clone(memory_format=torch.contiguous_format)
    if case.is_exact:
        return copy
    return copy.cpu() if name in case.frozen or not copy.is_floating_point() else copy.to("cpu", torch.float64)


@contextmanager
def in_float64():
    """Allow the PyTorch fallback, which float64 takes also where there are kernels."""
    with mock.patch.dict(os.environ, RIDGELINE_STRICT="0"), warnings.catch_warnings():
        warnings.simplefilter("ignore", ridgeline.FallbackWarning)
        yield


def tensors(case):
    return {name: operand for name, operand in case.operands.items() if operand is not None}


def differentiable(case):
    real = [name for name, operand in tensors(case).items() if operand.is_floating_point()]
    return [name for name in real if name not in (*case.frozen, *case.updated)]


def outcome(case, operands, wanted, cotangent):
    """Return the results, the updated operands, and the gradients of those that are `wanted`, by name."""
    leaves = {name: operands[name].detach().requires_grad_() for name in wanted}
    results = tree_leaves(case.function(**operands | leaves))
    found = {f"result {i}": result.detach() for i, result in enumerate(results)}
    found |= {name: operands[name].detach() for name in case.updated}
    if wanted:
        given = [cotangent(i, result) for i, result in enumerate(results)]
        outputs, given = zip(*[pair for pair in zip(results, given, strict=True) if pair[0].requires_grad], strict=True)
        gradients = torch.autograd.grad(outputs, list(leaves.values()), given, materialize_grads=True)
        found |= {f"gradient of {name}": gradient for name, gradient in zip(wanted, gradients, strict=True)}
    return found


def assert_near(name, found, expected, dtype, terms):
    """`terms` is about how many products went into the whole result."""
    assert found.shape == expected.shape, name
    tolerance = max(TOLERANCES[dtype], TOLERANCES[found.dtype])
    expected = expected.double()
    fits = expected.abs() < torch.finfo(found.dtype).max / 2
    if not fits.any():
        assert expected.isfinite().all(), name
        return
    scale = float(expected.abs().max())
    if found.numel() < FEW_VALUES:  # all of them may be sums that happen to cancel
        scale = max(scale, (terms / found.numel()) ** 0.5)
    error = float((found.cpu().double() - expected)[fits].abs().max())
    assert error <= tolerance * scale, f"{name} is off by {error:.3g}, at a scale of {scale:.3g}"


def check(case, draw):
    copies = {name: plain_copy(case, name) for name in case.operands}
    before = {name: memory_of(operand).clone() for name, operand in tensors(case).items()}
    # A step changes its state, so it runs once: with gradients or without.
    wanted = [name for name in differentiable(case) if draw.flip(0.85)] if not case.updated or draw.flip() else []
    cotangents = []

    def cotangent(i, result):
        if i == len(cotangents):
            cotangents.append(draw.laid_out(torch.randn(result.shape).to(result.dtype)))
        return cotangents[i].to(result)

    runs = [wanted] if case.updated or not wanted else [[], wanted]
    outcomes = [outcome(case, case.operands, names, cotangent) for names in runs]
    with in_float64():
        expected = outcome(case, copies, wanted, lambda i, result: cotangent(i, result).contiguous())

    for name, found in (item for each in outcomes for item in each.items()):
        if case.is_exact:
            assert torch.equal(found.double(), expected[name].double()), f"{name} differs"
        else:
            assert_near(name, found, expected[name], draw.dtype, expected["result 0"].numel())
    for name, operand in tensors(case).items():
        if name in case.updated:  # only what lies between its elements must stay
            place = (operand.shape, operand.stride(), operand.storage_offset())
            before[name].view(operand.dtype).as_strided(*place).copy_(operand.detach())
        assert torch.equal(memory_of(operand), before[name]), f"{name} was overwritten"


@cache
def shrunk(gpu, sm_count):
    return Gpu(gpu.architecture, sm_count, gpu.shared_bytes)


def drawn(name, seed, device, most, patch):
    """Return a case and its draw. Routes mostly see a small GPU, so that small operands reach those of large ones."""
    draw = Draw(f"{name} {seed}", device, most)
    sm_count = draw.one_of(2, 8, None)
    if sm_count and not devices.why_no_kernels(device):
        gpu = shrunk(devices.gpu(device), sm_count)
        patch.setattr(devices, "gpu", lambda _: gpu)
        patch.setattr(fft_routes, "_MIN_SCRATCH", 2**20)
    forget_plans()
    return CASES[name](draw), draw


def check_seeds(name, seeds, device, most):
    if name.endswith("fp8"):
        skip_without_fp8(device)
    faults = []
    for seed in seeds:
        with pytest.MonkeyPatch.context() as patch:
            case, draw = drawn(name, seed, device, most, patch)
            try:
                check(case, draw)
            except AssertionError as error:
                layouts = {k: (x.shape, x.stride(), x.storage_offset(), x.dtype) for k, x in tensors(case).items()}
                faults.append(f"seed {seed}: {error}\n{layouts}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", CASES)
def test_the_pytorch_fallback(name):
    check_seeds(name, range(12), torch.device("cpu"), 2**11)


@pytest.mark.parametrize("name", CASES)
def test_emulated_kernels(name, monkeypatch, nan_filled):
    check_seeds(name, range(1), back_end("emulated", monkeypatch), 2**13)


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, GPU_SEEDS, SEEDS_OF_A_TEST))
@pytest.mark.parametrize("name", CASES)
def test_kernels(name, first, nan_filled):
    check_seeds(name, range(first, first + SEEDS_OF_A_TEST), torch.device("cuda:0"), 2**19)


@pytest.mark.parametrize("strided", ["gate", "v", "dy"])
def test_a_factor_of_a_split_fft_has_its_own_strides(kernel_device, strided):
    length = 12289  # the edge kernel has a variant for contiguous time only with the largest segments
    operands = {name: torch.randn(1, 1, length).to(kernel_device) for name in ("u", "gate", "v", "dy")}
    operands[strided] = torch.randn(1, 1, 2 * length).to(kernel_device)[..., ::2]
    h = (torch.randn(1, length) / length**0.5).to(kernel_device)

    def run(u, gate, v, dy, h):
        u, gate = u.detach().requires_grad_(), gate.detach().requires_grad_()
        y = ridgeline.hyena_fir(u, gate, v, h) if strided == "v" else ridgeline.fft_conv(u, h, gate=gate)
        return y, *torch.autograd.grad(y, (u, gate), dy)

    found = run(**operands, h=h)
    with in_float64():
        expected = run(**{name: x.double().contiguous() for name, x in operands.items()}, h=h.double())
    for pair in zip(found, expected, strict=True):
        assert_accurate(*pair)


def test_every_public_operation_has_a_case():
    on_models = {"accelerate", "generation_fallback", "restore", "load_model", "quantize_model", "save_model"}
    on_models.add("dequantize_model")
    public = [(name, module) for module in (ridgeline, nvfp4) for name in module.__all__ if name not in on_models]
    functions = {name for name, module in public if inspect.isfunction(getattr(module, name))}
    assert functions <= CASES.keys()


def test_the_cases_reach_every_kernel(monkeypatch):
    unreached, device = set(Path(ridgeline.__file__).parent.rglob("*.cu")), torch.device("cpu")
    monkeypatch.setattr(devices, "why_no_kernels", lambda device: None)
    monkeypatch.setattr(devices, "gpu", lambda device: emulator.GPU)
    monkeypatch.setattr(driver, "tensor_map", lambda *_: bytes(driver.TENSOR_MAP_BYTES))
    monkeypatch.setattr(launch.Kernel, "on", lambda kernel, _: lambda *_: unreached.discard(kernel.variant.source))
    for seed in range(GPU_SEEDS):
        for name in CASES:
            with monkeypatch.context() as patch:
                case, _ = drawn(name, seed, device, 2**19, patch)
                for wanted in ([], differentiable(case)):
                    outcome(case, case.operands, wanted, lambda _, result: result.detach())
        if not unreached:
            break
    assert not unreached
