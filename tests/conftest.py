"""One suite for three back ends: the PyTorch fallback, the kernels emulated on a CPU, and the GPU."""

import contextlib
import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from ridgeline.bench import baselines
from ridgeline.io import checkpoints
from ridgeline.runtime import device as devices
from ridgeline.runtime import driver
from tests import emulator, other_gpus
from tests.common import ALL_GPUS, forget_plans

settings.register_profile(
    "ridgeline",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("RIDGELINE_TEST_EXAMPLES", "30")),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("ridgeline")

# Inductor spends seconds on probing the CPU's vector units and on their headers, and Ridgeline is opaque to it anyway.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start, whose idle threads would spin

# transformers is the oracle on the CPU, but it binds to these packages' CUDA kernels at import if they are installed.
if hidden := [name for name in ("mamba_ssm", "causal_conv1d") if importlib.util.find_spec(name)]:
    with contextlib.ExitStack() as stack, contextlib.suppress(ImportError):
        for name in set(hidden) - sys.modules.keys():
            sys.modules[name] = None
            stack.callback(sys.modules.pop, name)
        for family in ("mamba", "falcon_mamba", "jamba"):
            importlib.import_module(f"transformers.models.{family}.modeling_{family}")

GUARD, SENTINEL = 4096, 123  # which every dtype holds
SKIPPED = pytest.StashKey[bool]()
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    choices = sorted(gpu.architecture for gpu in ALL_GPUS)
    parser.addoption("--arch", type=int, choices=choices, help="make the GPU play this architecture; see other_gpus.py")


def pytest_configure(config):
    if architecture := config.getoption("arch"):
        other_gpus.play(architecture)


def pytest_terminal_summary(terminalreporter, config):
    if architecture := config.getoption("arch"):
        terminalreporter.line(f"The GPU played sm_{architecture}. That checks its routes' values, not their speed.")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of PyTorch and transformers again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


def pytest_runtest_makereport(item, call):
    if call.excinfo and call.excinfo.errisinstance(pytest.skip.Exception):
        item.stash[SKIPPED] = True


@pytest.fixture(autouse=True)
def _strict_and_seeded(monkeypatch):
    monkeypatch.setenv("RIDGELINE_STRICT", "1")
    torch.manual_seed(0)
    yield
    forget_plans()


@pytest.fixture
def allow_fallback(monkeypatch, recwarn):
    monkeypatch.delenv("RIDGELINE_STRICT")


@pytest.fixture
def nan_filled():
    """Make `torch.empty` return NaN, so that an element which no kernel wrote cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def back_end(name, monkeypatch):
    if name == "emulated":
        if emulator.COMPILER is None:
            pytest.skip("emulating the kernels needs g++ on Linux")
        monkeypatch.setattr(devices, "why_no_kernels", lambda device: None)
        monkeypatch.setattr(devices, "gpu", lambda device: emulator.GPU)
        monkeypatch.setattr(driver, "load", emulator.load)
        monkeypatch.setattr(driver, "tensor_map", emulator.tensor_map)
    return torch.device("cuda:0" if name == "cuda" else "cpu")


@pytest.fixture
def use_back_end(monkeypatch):
    return lambda name: back_end(name, monkeypatch)


@pytest.fixture(params=["portable", "emulated", GPU])
def device(request, monkeypatch, nan_filled):
    return back_end(request.param, monkeypatch)


@pytest.fixture(params=["emulated", GPU])
def kernel_device(request, monkeypatch, nan_filled):
    return back_end(request.param, monkeypatch)


@pytest.fixture(params=["portable", GPU])
def real_device(request, monkeypatch):
    """For what the emulator is too slow for, or adds nothing to."""
    return back_end(request.param, monkeypatch)


@pytest.fixture
def large_gpu():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def guard_bands(monkeypatch, request):
    """Surround all that a plan allocates with sentinels, and check them afterwards."""
    buffers = []

    def guarded(shape, strides, *, dtype, device):
        buffers.append(torch.full((torch.Size(shape).numel() + 2 * GUARD,), SENTINEL, dtype=dtype, device=device))
        return buffers[-1].as_strided(shape, strides, GUARD)

    monkeypatch.setattr(torch, "empty_strided", guarded)
    yield
    assert buffers or request.node.stash.get(SKIPPED, False)
    for buffer in buffers:
        assert (torch.cat([buffer[:GUARD], buffer[-GUARD:]]) == SENTINEL).all()


@pytest.fixture(scope="session")
def smol():
    """SmolLM2's folder. Off CI, its tests are skipped if it cannot be had."""
    pytest.importorskip("transformers")
    try:
        return checkpoints.locate(os.environ.get("RIDGELINE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))
    except FileNotFoundError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def prose():
    return Path(__file__).parents[1] / "LICENSE"


@pytest.fixture
def vortex():
    if baselines.vortex() is None and not os.environ.get("CI"):
        pytest.skip("vtx does not import; without a GPU it needs Triton 3.6")
    with torch.no_grad():
        yield baselines.vortex()
