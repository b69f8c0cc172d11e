"""Inputs and comparisons that every family's tests share."""

import torch

from ridgeline.bench import accuracy
from ridgeline.runtime.device import Card

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["rows", "columns"]
ELEMENTS = ["bf16", "f16", "f32"]
KIB = 1024
CARDS = [
    Card(80, 108, 163 * KIB),
    Card(89, 128, 99 * KIB),
    Card(90, 132, 227 * KIB),
    Card(100, 148, 227 * KIB),
    Card(120, 170, 99 * KIB),
]


def sequence(shape, device, dtype=torch.float32, layout="rows"):
    batch, channels, length = shape
    if layout == "columns":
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
