"""Inputs and comparisons that every family's tests share."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ridgeline.bench import accuracy
from ridgeline.runtime import device as devices
from ridgeline.runtime import dispatch, driver, launch
from ridgeline.runtime.device import Gpu
from ridgeline.runtime.layouts import working_dtype

DATA = Path(__file__).parent / "data"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["time_contiguous", "channel_last"]
ELEMENTS = ["bf16", "f16", "f32"]
KIB = 1024
GPUS = [
    Gpu(80, 108, 163 * KIB),
    Gpu(89, 128, 99 * KIB),
    Gpu(90, 132, 227 * KIB),
    Gpu(100, 148, 227 * KIB),
    Gpu(120, 170, 99 * KIB),
]
ALL_GPUS = [*GPUS, Gpu(86, 82, 99 * KIB)]  # which has Ampere's code and Ada's limits


def forget_plans():
    """A plan may hold a forced route, or an emulated kernel that the PyTorch fallback's tests must not find."""
    for operation in dispatch.OPERATIONS:
        operation.plans.clear()


def sequence(shape, device, dtype=torch.float32, layout="time_contiguous"):
    batch, channels, length = shape
    if layout == "channel_last":
        return torch.randn(batch, length, channels).to(device, dtype).transpose(1, 2)
    return torch.randn(shape).to(device, dtype)


def assert_accurate(result, exact, plain=None, name=""):
    """Without `plain` the limit is fp32's."""
    error = accuracy.measure(result, exact, exact if plain is None else plain)
    assert error.passes, (name, error)


def assert_follows_a_side_stream(run, x):
    """`run` returns tensors, and must not synchronise."""
    expected, late = run(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a kernel on the wrong stream would overtake the copy
            found = run(late.copy_(x))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


def assert_gradients(run, reference, leaves):
    """Compare the gradients of `run()` with those of `reference(dtype)`, and return them. Both give lists."""
    leaves = [leaf.requires_grad_() for leaf in leaves if leaf is not None]
    before, results = [leaf.detach().clone() for leaf in leaves], run()
    # Drawn in 16 bits, they would differ between PyTorch's releases.
    given = [torch.randn_like(each, dtype=working_dtype(each)).to(each.dtype) for each in results]

    def gradients(results):
        loss = sum((result * weight.to(result.dtype)).sum() for result, weight in zip(results, given, strict=True))
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    found = gradients(results)
    exact, plain = (gradients(reference(dtype)) for dtype in (torch.float64, results[0].dtype))
    for i, leaf in enumerate(leaves):
        assert (found[i].shape, found[i].dtype) == (leaf.shape, leaf.dtype)
        assert_accurate(found[i], exact[i].double(), plain[i], f"gradient {i}")
        torch.testing.assert_close(leaf, before[i], rtol=0, atol=0, equal_nan=True)
    return found


def saved_bytes(run, model):
    """Return the size of what `run()` keeps for its backward pass, beside the model's parameters."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


def is_emulated(device):
    return device.type == "cpu" and not devices.why_no_kernels(device)


def skip_if_emulated(device):
    if is_emulated(device):
        pytest.skip("each emulated variant takes seconds to build")


def torchrun(*arguments, **environment):
    """Run a script on two ranks of this machine, and return the finished process, which must have succeeded."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", *arguments]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=240, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


def launched_sources(monkeypatch, gpu):
    """Plan CPU tensors for `gpu`, and launch nothing. Return the set that collects each launch's source."""
    launched = set()
    monkeypatch.setattr(devices, "why_no_kernels", lambda device: None)
    monkeypatch.setattr(devices, "gpu", lambda device: gpu)
    monkeypatch.setattr(driver, "tensor_map", lambda *_: bytes(driver.TENSOR_MAP_BYTES))
    monkeypatch.setattr(launch.Kernel, "on", lambda kernel, _: lambda *_: launched.add(kernel.variant.source))
    return launched


def is_hopper(device):
    """Also if it is emulated."""
    return not devices.why_no_kernels(device) and devices.gpu(device).architecture == devices.HOPPER


def skip_without_fp8(device):
    if not devices.why_no_kernels(device) and devices.gpu(device).architecture < devices.ADA:
        pytest.skip("needs a GPU with FP8")
