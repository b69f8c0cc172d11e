"""What holds for the package as a whole."""

import zipfile
from pathlib import Path

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from ridgeline.runtime import device as devices
from ridgeline.runtime import driver, launch
from tests.common import GPUS

PACKAGE = Path(ridgeline.__file__).parent
FAMILY_FILES = {
    "api.py",
    "calls.py",
    "checks.py",
    "operations.py",
    "routes.py",
    "kernels",
    "portable.py",
    "reference.py",
}


@pytest.mark.parametrize("family", ["hyena", "mamba", "mlp", "nvfp4", "hadamard", "norm"])
def test_every_family_has_the_same_shape(family):
    assert {path.name for path in (PACKAGE / "ops" / family).iterdir()} >= FAMILY_FILES


def test_the_wheel_is_pure_and_holds_every_source(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(Path(__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    sources = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".cu", ".cuh", ".metal", ".json")]
    assert wheel.endswith("py3-none-any.whl")
    assert {path.relative_to(PACKAGE.parent).as_posix() for path in sources} <= set(zipfile.ZipFile(wheel).namelist())


def new(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def sequences(length):
    return [new(2, 4096, length) for _ in range(3)]


@pytest.fixture
def loaded(monkeypatch):
    """Plan for Hopper, launch nothing, and return the variants that were asked for."""
    variants = set()
    monkeypatch.setattr(devices, "why_no_kernels", lambda device: None)
    monkeypatch.setattr(devices, "gpu", lambda device: GPUS[2])
    monkeypatch.setattr(driver, "tensor_map", lambda *_: bytes(driver.TENSOR_MAP_BYTES))
    monkeypatch.setattr(launch.Kernel, "on", lambda kernel, _: variants.add(kernel.variant) or (lambda *_: None))
    return variants


@pytest.mark.parametrize(
    ("call", "most"),
    [
        pytest.param(lambda n: ridgeline.hyena_fir(*sequences(n), new(256, 128)), 2, id="hyena_fir"),
        pytest.param(lambda n: ridgeline.hyena_modal(*sequences(n), new(4096, 16), new(4096, 16)), 2, id="hyena_modal"),
        pytest.param(lambda n: ridgeline.fft_conv(new(2, 64, n), new(64, n)), 30, id="fft_conv"),
        pytest.param(lambda n: ridgeline.causal_conv1d(new(2, 4096, n), new(4096, 4)), 1, id="causal_conv1d"),
        pytest.param(
            lambda n: ridgeline.selective_scan(*sequences(n)[:2], new(4096, 16), new(2, 16, n), new(2, 16, n)),
            6,
            id="scan",
        ),
        pytest.param(
            lambda n: ridgeline.gated_mlp(new(n // 20, 512), new(2048, 512), new(2048, 512), new(512, 2048)),
            20,
            id="mlp",
        ),
        pytest.param(lambda n: nvfp4.linear(new(n // 200 + 1, 4096), nvfp4.quantize(new(4096, 4096))), 15, id="nvfp4"),
        pytest.param(lambda n: ridgeline.hadamard(new(n, 4096)), 1, id="hadamard"),
        pytest.param(lambda n: ridgeline.rms_norm(new(n, 4096), new(4096)), 1, id="rms_norm"),
        pytest.param(lambda n: ridgeline.rotary(new(2, n, 32, 128), new(n, 64), new(n, 64)), 1, id="rotary"),
    ],
)
def test_200_lengths_draw_on_a_small_set_of_kernels(loaded, call, most):
    for length in range(100, 100000, 499):
        call(length)
    assert 0 < len(loaded) <= most


@pytest.mark.parametrize("length", [500, 2048, 4096, 16384, 65536])
@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        pytest.param(ridgeline.hyena_fir, lambda n: [*sequences(n), new(256, 128)], id="hyena_fir"),
        pytest.param(ridgeline.hyena_modal, lambda n: [*sequences(n), new(4096, 16), new(4096, 16)], id="hyena_modal"),
        pytest.param(ridgeline.fft_conv, lambda n: [new(2, 4096, n), new(4096, n)], id="fft_conv"),
        pytest.param(ridgeline.causal_conv1d, lambda n: [new(2, 4096, n), new(4096, 4)], id="causal_conv1d"),
        pytest.param(
            ridgeline.selective_scan,
            lambda n: [*sequences(n)[:2], new(4096, 16), new(2, 16, n), new(2, 16, n)],
            id="scan",
        ),
    ],
)
def test_memory_grows_with_the_length_alone(loaded, monkeypatch, function, inputs, length):
    allocate, sizes = torch.empty_strided, []

    def counting(*arguments, **options):
        sizes[-1] += (tensor := allocate(*arguments, **options)).nbytes
        return tensor

    monkeypatch.setattr(torch, "empty_strided", counting)
    for steps in (length, 10 * length):
        leaves = [x.requires_grad_() for x in inputs(steps)]
        sizes.append(0)
        y = function(*leaves)
        sizes.append(0)
        torch.autograd.grad(y, leaves, y)
    # The longer of two FFTs may be the only one that needs chunks, whose size the manual bounds.
    workspace_bytes = max(2**27, 3 * y.nbytes // 4) if function is ridgeline.fft_conv else 0
    for short, long in zip(sizes[:2], sizes[2:], strict=True):
        assert short < long <= 11 * short + workspace_bytes
