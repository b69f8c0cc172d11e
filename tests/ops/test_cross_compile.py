"""Compile every kernel and route for every architecture, without a GPU. Spills fail.

RIDGELINE_TEST_ALL_VARIANTS=1 adds every filter size, dtype and set of options, which takes far longer.
"""

import os
import re

import pytest

from ridgeline.runtime import nvrtc
from tests.common import CARDS, ELEMENTS
from tests.ops.hadamard import variants as hadamard_variants
from tests.ops.hyena import variants
from tests.ops.mamba import variants as mamba_variants
from tests.ops.mlp import variants as mlp_variants
from tests.ops.nvfp4 import variants as nvfp4_variants

pytestmark = pytest.mark.cross_compile


def kernels(card):
    exhaustive = os.environ.get("RIDGELINE_TEST_ALL_VARIANTS") == "1"
    yield from hadamard_variants.kernels(card, exhaustive)
    yield from mamba_variants.kernels(card, exhaustive)
    yield from mlp_variants.kernels(card, exhaustive)
    yield from nvfp4_variants.kernels(card, exhaustive)
    yield from variants.small_kernels()
    yield from variants.fft_kernels(card, exhaustive)
    if exhaustive:
        for element in ELEMENTS:
            for modal, size in variants.SIZES:
                yield from variants.tiled_kernels(card, element, modal, size)
                yield from variants.training_kernels(card, element, modal, size)
        return
    for modal, size in ((False, 7), (False, 128), (True, 16)):
        yield from variants.tiled_kernels(card, "bf16", modal, size, [variants.EVO2])
        if modal or card.architecture == 90:
            yield from variants.training_kernels(card, "bf16", modal, size, [variants.EVO2], bands=1)
    yield from variants.training_kernels(card, "bf16", False, 128, [{}], bands=1)
    # The ones that need the most registers.
    yield from variants.tiled_kernels(card, "f16", False, 257, [{}])
    yield from variants.tiled_kernels(card, "f32", True, 64, [{}, variants.EVO2])
    if card.architecture == 120:
        yield from variants.training_kernels(card, "f32", False, 128, [variants.EVO2])


def cases():
    for card in CARDS:
        for kernel in kernels(card):
            values = "-".join(str(value) for _, value in kernel.variant.parameters)
            yield pytest.param(card, kernel, id=f"sm_{card.architecture}-{kernel.variant.source.stem}-{values}")


@pytest.mark.parametrize(("card", "kernel"), list(cases()))
def test_compiles_without_spills(card, kernel):
    assert nvrtc.why_unavailable(card.architecture) is None
    _, log = nvrtc.compile_cubin(kernel.variant, card.architecture, "--ptxas-options=-v")
    assert re.findall(r"(\d+) bytes stack frame", log) == ["0"], log
    assert "warning" not in log, log
    assert "serialized" not in log or kernel.variant.source.stem == "wgmma_gemm", log  # one of those is fastest so
    assert kernel.shared_bytes <= card.shared_bytes
