"""Compile every kernel and route for every architecture, without a GPU. Spills fail.

RIDGELINE_TEST_ALL_VARIANTS=1 adds every filter size, dtype and set of options, which takes far longer.
"""

import os
import re

import pytest

from ridgeline.runtime import nvrtc
from tests.common import ELEMENTS, GPUS
from tests.ops.attention import variants as attention_variants
from tests.ops.hadamard import variants as hadamard_variants
from tests.ops.hyena import variants
from tests.ops.mamba import variants as mamba_variants
from tests.ops.mlp import variants as mlp_variants
from tests.ops.norm import variants as norm_variants
from tests.ops.nvfp4 import variants as nvfp4_variants
from tests.ops.ssd import variants as ssd_variants

pytestmark = pytest.mark.cross_compile


def kernels(gpu):
    exhaustive = os.environ.get("RIDGELINE_TEST_ALL_VARIANTS") == "1"
    yield from attention_variants.kernels(exhaustive)
    yield from attention_variants.decode_kernels(gpu, exhaustive)
    yield from mlp_variants.gemv_kernels(gpu, exhaustive)
    yield from mlp_variants.expert_kernels(gpu, exhaustive)
    yield from ssd_variants.kernels(gpu, exhaustive)
    yield from norm_variants.kernels(gpu, exhaustive)
    yield from hadamard_variants.kernels(gpu, exhaustive)
    yield from mamba_variants.kernels(gpu, exhaustive)
    yield from mlp_variants.kernels(gpu, exhaustive)
    yield from nvfp4_variants.kernels(gpu, exhaustive)
    yield from variants.small_kernels()
    yield from variants.short_block_kernels(gpu, exhaustive)
    yield from variants.fft_kernels(gpu, exhaustive)
    if exhaustive:
        for element in ELEMENTS:
            for modal, size in variants.SIZES:
                yield from variants.tiled_kernels(gpu, element, modal, size)
                yield from variants.training_kernels(gpu, element, modal, size)
        return
    for modal, size in ((False, 7), (False, 128), (True, 16)):
        yield from variants.tiled_kernels(gpu, "bf16", modal, size, [variants.EVO2])
        if modal or gpu.architecture == 90:
            yield from variants.training_kernels(gpu, "bf16", modal, size, [variants.EVO2], channel_tiles=1)
    yield from variants.training_kernels(gpu, "bf16", False, 128, [{}], channel_tiles=1)
    # The ones that need the most registers.
    yield from variants.tiled_kernels(gpu, "f16", False, 257, [{}])
    yield from variants.tiled_kernels(gpu, "f32", True, 64, [{}, variants.EVO2])
    if gpu.architecture == 120:
        yield from variants.training_kernels(gpu, "f32", False, 128, [variants.EVO2])


def cases():
    for gpu in GPUS:
        for kernel in kernels(gpu):
            values = "-".join(str(value) for _, value in kernel.variant.parameters)
            yield pytest.param(gpu, kernel, id=f"sm_{gpu.architecture}-{kernel.variant.source.stem}-{values}")


@pytest.mark.parametrize(("gpu", "kernel"), list(cases()))
def test_compiles_without_spills(gpu, kernel):
    assert nvrtc.why_unavailable(gpu.architecture) is None
    _, log = nvrtc.compile_cubin(kernel.variant, gpu.architecture, "--ptxas-options=-v")
    assert re.findall(r"(\d+) bytes stack frame", log) == ["0"], log
    assert "warning" not in log, log
    assert "serialized" not in log, log
    assert kernel.shared_bytes <= gpu.shared_bytes
