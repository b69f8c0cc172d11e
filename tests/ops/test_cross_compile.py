"""Compile every kernel and route for every architecture, without a GPU. Spills and starved SMs fail.

RIDGELINE_TEST_ALL_VARIANTS=1 adds every filter size, dtype and set of options, which takes far longer.
"""

import os
import re

import pytest

from ridgeline.runtime import nvrtc
from ridgeline.runtime.launch import ceil_div
from tests.common import ELEMENTS, GPUS, KIB
from tests.ops.attention import variants as attention_variants
from tests.ops.hadamard import variants as hadamard_variants
from tests.ops.hyena import variants
from tests.ops.mamba import variants as mamba_variants
from tests.ops.mlp import variants as mlp_variants
from tests.ops.norm import variants as norm_variants
from tests.ops.nvfp4 import variants as nvfp4_variants
from tests.ops.ssd import variants as ssd_variants

pytestmark = pytest.mark.cross_compile
EXHAUSTIVE = os.environ.get("RIDGELINE_TEST_ALL_VARIANTS") == "1"


def kernels(gpu, exhaustive=EXHAUSTIVE):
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


def resident_warps(gpu, kernel, registers):
    """Each of an SM's four schedulers has 512 registers a lane, in units of 8. No GPU holds fewer than 16 blocks."""
    warps, room = kernel.threads // 32, 4 * (512 // (ceil_div(registers, 8) * 8))
    return warps * min(room // warps, gpu.blocks_that_fit(kernel.shared_bytes), 16)


def fewest_warps(gpu, kernel):
    """Two for each scheduler, but for the kernels that docs/internals/kernels.md excuses."""
    parameters, source = dict(kernel.variant.parameters), kernel.variant.source.name
    if source == "scan.cu" and parameters["OUTPUTS"] and (parameters["STATES"] > 128 or gpu.shared_bytes < 100 * KIB):
        return 4
    is_hyena_in_fp32 = "hyena" in kernel.variant.name and parameters.get("ELEMENT") == "f32"
    return 1 if EXHAUSTIVE else 4 if is_hyena_in_fp32 or source == "persistent_gemm.cu" else 8


@pytest.mark.parametrize(("gpu", "kernel"), list(cases()))
def test_compiles_without_spills(gpu, kernel):
    assert nvrtc.why_unavailable(gpu.architecture) is None
    _, log = nvrtc.compile_cubin(kernel.variant, gpu.architecture, "--ptxas-options=-v")
    assert re.findall(r"(\d+) bytes stack frame", log) == ["0"], log
    assert "warning" not in log, log
    assert "serialized" not in log, log
    assert resident_warps(gpu, kernel, int(re.search(r"Used (\d+) registers", log)[1])) >= fewest_warps(gpu, kernel)
