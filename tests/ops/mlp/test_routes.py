"""Every route gives the right result and stays inside its buffers, and the choice is one that the GPU can run."""

from dataclasses import astuple
from itertools import product

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from ridgeline.ops.mlp import routes
from ridgeline.ops.mlp.routes import Mode, SkinnyGemm
from ridgeline.runtime import launch
from tests.common import GPUS, is_hopper
from tests.ops.mlp import variants
from tests.ops.mlp.common import NAMES, check_forward, check_gradients, operands
from tests.ops.nvfp4 import variants as packed_variants
from tests.ops.nvfp4.test_routes import force as force_packed

HOPPER = GPUS[2]
DTYPES = {2: torch.bfloat16, 4: torch.float32}
# The emulator compiles for a second or two, so it takes one route of each kind.
EMULATED = {(16, 16, 4, 12, 1), (64, 64, 2, 7, 1), (128, 224, 1, 5, 2), (128, 128, 1, 6, 1), (32, 32, 4, 1, 2, True)}
EMULATED |= {(16, 8, 2, 3, 3, 8), (128, 64, 2, 4, 4)}


def forced(found):
    """Parametrise a test by its back end, and by pairs of a route and an item size."""
    cases = []
    for route, size in sorted(set(found), key=repr):
        cases.append(pytest.param("cuda", route, size, marks=pytest.mark.gpu, id=f"cuda-{route}-{size}"))
        if astuple(route) in EMULATED:
            cases.append(pytest.param("emulated", route, size, id=f"emulated-{route}-{size}"))
    return pytest.mark.parametrize(("kernel_device", "route", "itemsize"), cases, indirect=["kernel_device"])


def of_modes(*modes):
    """Those of Hopper, and of the GPUs without TMA."""
    return [
        (route, size)
        for c, mode, size in product(GPUS[1:3], modes, DTYPES)
        for route in variants.routes_of(c, mode, size)
    ]


@pytest.fixture
def runnable(kernel_device, route):
    if not is_hopper(kernel_device) and route.name in ("persistent_gemm", "wgmma_gemm"):
        pytest.skip("needs Hopper")


def force(monkeypatch, route, *modes):
    monkeypatch.setattr(routes, "choose", lambda gpu, mode, *_: route if mode in modes else None)


def sizes(route, device):
    """Return ragged rows and outputs that give each block several tiles, and inputs that go round the ring."""
    if device.type == "cpu":
        return route.rows * getattr(route, "cluster", 1) + 9, route.width + 24, 200
    return min(41 * route.rows - 7, 4700), 2056, 3336


@forced(of_modes(Mode.GATE_UP, Mode.LINEAR))
def test_forward_routes(kernel_device, runnable, guard_bands, monkeypatch, route, itemsize):
    force(monkeypatch, route, Mode.GATE_UP, Mode.LINEAR)
    rows, width, hidden = sizes(route, kernel_device)
    ragged = 0 if getattr(route, "aligned", True) else 3
    check_forward(operands(rows, hidden + ragged, width + ragged, kernel_device, DTYPES[itemsize], bias=True))
    check_gradients(operands(rows, 64, width, kernel_device, DTYPES[itemsize], bias=True))
    if kernel_device.type == "cuda" and itemsize == 2:
        check_forward(operands(rows, 72, width, kernel_device, torch.float16, outputs=431), "gelu")


@forced(of_modes(Mode.BACKWARD))
def test_gradient_routes(kernel_device, runnable, guard_bands, monkeypatch, route, itemsize):
    force(monkeypatch, route, Mode.BACKWARD)
    rows, width, outputs = sizes(route, kernel_device)
    check_gradients(operands(rows, 24, width, kernel_device, torch.float16, outputs=outputs), "gelu_tanh")
    check_gradients(operands(rows, 24, width, kernel_device, torch.float16), "gelu_tanh", recompute=True)


@pytest.mark.parametrize("layout", ["stacked", "swapped", "apart"])
@pytest.mark.parametrize("width", [64, 431])
def test_cublas_takes_one_gemm_only_for_weights_side_by_side(kernel_device, monkeypatch, layout, width):
    monkeypatch.setattr(routes, "choose", lambda *_: None)
    arguments = operands((3, 100), 24, width, kernel_device, torch.bfloat16)
    check_forward(arguments)  # the plan has met the other layout first
    pair = torch.stack([arguments["w_gate"], arguments["w_up"]])
    laid = {"stacked": pair, "swapped": list(pair)[::-1], "apart": [w.clone() for w in pair]}[layout]
    products, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda *factors, out: products.append(mm(*factors, out=out)))
    check_forward(arguments | {"w_gate": laid[0], "w_up": laid[1]})
    assert len(products) == (2 if layout == "stacked" else 3)


@forced((route, size) for size in DTYPES for route in packed_variants.routes_of(HOPPER, size))
def test_nvfp4_routes_take_gate_and_up_at_once(kernel_device, runnable, guard_bands, monkeypatch, route, itemsize):
    force_packed(route, itemsize, kernel_device, monkeypatch)
    for hidden in (1024, 1040) if kernel_device.type == "cuda" else (272,):
        arguments = operands(2 * route.rows - 1, hidden, 139, kernel_device, DTYPES[itemsize], bias=True)
        check_forward(arguments | {name: nvfp4.quantize(arguments[name]) for name in NAMES[1:3]}, "gelu")


@pytest.mark.parametrize("packed", [False, True])
def test_decoding_is_two_launches(kernel_device, monkeypatch, packed):
    arguments = operands(1, 256, 256, kernel_device, torch.bfloat16)
    arguments |= {name: nvfp4.quantize(arguments[name]) for name in NAMES[1:4] if packed}
    launches, run = [], launch._Launch.run
    monkeypatch.setattr(launch._Launch, "run", lambda *values: launches.append(run(*values)))
    monkeypatch.delattr(torch, "mm")
    ridgeline.gated_mlp(**arguments)
    assert len(launches) == 2


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_routes_are_few_and_fit_the_gpu(gpu):
    for mode in Mode:
        found = variants.routes_of(gpu, mode, 2)
        assert len(found) <= 24
        assert all(route.shared_bytes(mode) <= gpu.shared_bytes for route in found)
        assert gpu is HOPPER or all(isinstance(route, SkinnyGemm) for route in found)
    assert isinstance(routes.choose(gpu, Mode.GATE_UP, 1, 14336, 4096, 2, True), SkinnyGemm)


def test_cublas_gets_aligned_operands_from_many_rows_on(kernel_device, monkeypatch):
    monkeypatch.setattr(routes, "choose", lambda *_: None)
    widths, addmm = [], torch.addmm
    monkeypatch.setattr(
        torch, "addmm", lambda *factors, out: widths.append(len(factors[2])) or addmm(*factors, out=out)
    )
    for rows in (511, 512):
        check_forward(operands(rows, 27, 43, kernel_device, torch.float16, bias=True))
    assert widths == [27, 27, 43, 32, 32, 48]
