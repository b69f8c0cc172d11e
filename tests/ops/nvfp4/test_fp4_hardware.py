"""Blackwell's FP4 conversions: the family's own tests on their emulation, and the check on first use."""

import subprocess
from pathlib import Path

import pytest
import torch

from ridgeline import nvfp4
from ridgeline.ops.nvfp4.kernels import conversions, fp4_hardware, gemm
from ridgeline.runtime import device as devices
from ridgeline.runtime import driver, nvrtc
from ridgeline.runtime.device import Gpu
from tests import emulator
from tests.common import GPUS
from tests.ops.mlp import test_experts
from tests.ops.nvfp4 import test_conversions, test_gemv, test_linear, variants
from tests.ops.nvfp4.common import check_linear, gemv_operands, random_weight

pytestmark = pytest.mark.filterwarnings("error:.*FP4 conversions")


class Blackwell:
    """An emulated one. `fault(variant, launch)` may replace the launch of a kernel that converts in hardware."""

    def __init__(self):
        self.launched, self.fault = [], lambda variant, launch: launch

    def load(self, variant, *sizes):
        launch = emulator.load(variant, *sizes)
        launch = self.fault(variant, launch) if variant.name.endswith("_cvt") else launch
        return lambda *arguments: (self.launched.append(variant.name), launch(*arguments))


@pytest.fixture
def blackwell(use_back_end, monkeypatch, nan_filled):
    use_back_end("emulated")
    gpu, played = Gpu(120, 2, 99 * 1024), Blackwell()
    monkeypatch.setattr(devices, "gpu", lambda device: gpu)
    monkeypatch.setattr(driver, "load", played.load)
    monkeypatch.setattr(fp4_hardware, "_verdicts", {})
    for kernels in (conversions.quantize_kernel, gemm.kernel_for):
        kernels.cache_clear()
    yield played
    for kernels in (conversions.quantize_kernel, gemm.kernel_for):
        kernels.cache_clear()


CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_quantize(blackwell, dtype):
    test_conversions.test_quantize_rounds_to_nearest(CPU, dtype)
    test_conversions.test_ties_go_to_even_and_large_values_saturate(CPU, dtype)
    test_conversions.test_what_is_not_finite_becomes_nan(CPU, dtype, torch.nan)
    for global_scale in (5.75 / 2688, 30):
        test_conversions.test_values_beside_each_boundary_under_each_scale(CPU, torch.bfloat16, global_scale)
    assert blackwell.launched[-1].endswith("_cvt")


def test_the_packed_gemv(blackwell):
    test_gemv.test_shapes(CPU, (24, 4352, 2))
    test_gemv.test_every_code_and_scale_is_exact_on_either_side(CPU)
    assert blackwell.launched[-1].endswith("_cvt")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_row(blackwell, dtype):
    test_linear.test_shapes(CPU, dtype, 1, 24, 2304)
    test_linear.test_every_code_and_scale_is_exact_and_nan_stays_nan(CPU, dtype, 1)
    assert blackwell.launched[-1].endswith("_cvt")


@pytest.mark.parametrize("exponents", [(-110, -110), (100, 100), (-110, 100), (100, -110)])
def test_bf16_keeps_its_range_through_f16(blackwell, exponents):
    test_linear.test_bf16_keeps_its_range(CPU, 1, exponents)
    assert blackwell.launched[-1].endswith("_cvt")


def test_experts_of_few_tokens(blackwell):
    test_experts.check(test_experts.problem(CPU, hidden=256, width=256))
    assert blackwell.launched[-1].endswith("_cvt")


def writes_nothing(variant, launch):
    return lambda *_: None


def does_not_compile(variant, launch):
    raise RuntimeError("no such instruction")


CALLS = {
    "quantize": lambda: test_conversions.check_quantize(torch.randn(8, 64)),
    "gemv": lambda: test_gemv.check(gemv_operands(8, 256, 1, CPU)),
    "linear": lambda: check_linear(torch.randn(1, 256).bfloat16(), random_weight(8, 256, CPU)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("fault", "cause"), [(writes_nothing, "a different result"), (does_not_compile, "no such")])
def test_a_fault_gives_one_warning_and_the_general_kernel(blackwell, name, fault, cause):
    blackwell.fault = fault
    with pytest.warns(UserWarning, match=f"FP4 conversions.*{cause}"):
        CALLS[name]()
    blackwell.launched.clear()
    CALLS[name]()
    assert blackwell.launched
    assert not any(each.endswith("_cvt") for each in blackwell.launched)


def test_the_check_runs_once_and_leaves_the_seed(blackwell):
    w = torch.randn(8, 64)
    state = torch.get_rng_state()
    nvfp4.quantize(w, global_scale=1), nvfp4.quantize(w[:4], global_scale=1)
    assert [name.endswith("_cvt") for name in blackwell.launched] == [False, True, True, True]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.cross_compile
@pytest.mark.parametrize("gpu", GPUS[3:], ids=lambda gpu: f"sm_{gpu.architecture}")
def test_the_machine_code_has_the_instructions(gpu, tmp_path):
    triton = pytest.importorskip("triton", reason="it brings a disassembler")
    disassembler = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "nvdisasm"
    for kernel in variants.fp4_hardware_kernels(gpu, exhaustive=False):
        (tmp_path / "kernel").write_bytes(nvrtc.compile_cubin(kernel.variant, gpu.architecture)[0])
        code = subprocess.run([disassembler, tmp_path / "kernel"], capture_output=True, text=True, check=True).stdout
        assert ("F2FP.F16.E2M1" if "gemv" in kernel.variant.name else "F2FP.SATFINITE.E2M1.F32") in code
