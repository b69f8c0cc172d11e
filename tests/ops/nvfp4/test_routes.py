"""Every route, forced, and the choice among them."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from ridgeline import nvfp4
from ridgeline.ops.nvfp4 import reference, routes
from ridgeline.ops.nvfp4.routes import Gemv, GroupedGemm, MmaGemm, WgmmaGemm
from ridgeline.runtime import device as devices
from tests.common import GPUS, assert_accurate
from tests.ops.nvfp4 import variants
from tests.ops.nvfp4.common import check_linear, exact, gemv_operands, random_weight

HOPPER, ADA = GPUS[2], GPUS[1]
FORCED = {(route, size): None for gpu in (HOPPER, ADA) for size in (2, 4) for route in variants.routes_of(gpu, size)}


def force(route, itemsize, device, monkeypatch):
    gpu = devices.gpu(device)
    if (isinstance(route, WgmmaGemm) and gpu.architecture != 90) or route.shared_bytes(itemsize) > gpu.shared_bytes:
        pytest.skip("this GPU cannot run the route")
    monkeypatch.setattr(routes, "choose_parts", lambda _, rows, *__: [(route, rows)])


@pytest.mark.parametrize(("route", "itemsize"), FORCED, ids=str)
def test_each_route_over_partial_tiles_and_many_stages(kernel_device, monkeypatch, route, itemsize):
    force(route, itemsize, kernel_device, monkeypatch)
    dtypes, widths = ([torch.bfloat16, torch.float16] if itemsize == 2 else [torch.float32]), [4352, 4160, 4112, 16]
    if kernel_device.type == "cpu":  # each variant is slow to build, and a warpgroup's are slow to run
        dtypes, widths = dtypes[:1], [1280 if isinstance(route, WgmmaGemm) else 4352]
    rows = 1 if isinstance(route, Gemv) else route.rows + 3
    for dtype in dtypes:
        for width in widths:
            weight = random_weight(route.outputs + 5, width, kernel_device, per_row=True)
            check_linear(
                torch.randn(rows, width).to(kernel_device, dtype), weight, torch.randn_like(weight.global_scale)
            )


@pytest.mark.parametrize(("rows", "width", "share"), [(131, 320, 0), (33, 1344, 4), (131, 640, 4), (9, 256, 6)])
def test_the_grouped_gemm_with_one_matrix(kernel_device, monkeypatch, guard_bands, rows, width, share):
    force(replace(routes.choose_grouped(devices.gpu(kernel_device)), share=share), 2, kernel_device, monkeypatch)
    weight = random_weight(24 if width > 999 else 264, width, kernel_device, per_row=True)
    x = torch.randn(rows, 2 * width).to(kernel_device, torch.bfloat16)[:, :width]
    check_linear(x, weight, torch.randn_like(weight.global_scale))


def test_shares_are_even_and_no_tile_has_more_parts_than_there_is_room_for():
    for rows, outputs, width in product((32, 256), (256, 1024, 7168), range(64, 30000, 448)):
        for route in (route for _, route in routes._grouped(HOPPER, rows, outputs, width, 1) if route.share):
            steps = route.steps(width // 16)
            parts = [
                (first + steps - 1) // route.share - first // route.share + 1 for first in range(0, 56 * steps, steps)
            ]
            assert route.share % 2 == 0 and max(parts) <= route.most_parts(width // 16)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 80), (torch.bfloat16, 2112)])
def test_warpgroups_on_odd_widths(kernel_device, monkeypatch, guard_bands, dtype, width):
    force(WgmmaGemm(64, 64, 4, 3, 3), 2, kernel_device, monkeypatch)
    check_linear(
        torch.randn(2, 9, 2 * width).to(kernel_device, dtype)[..., :width], random_weight(63, width, kernel_device)
    )


@pytest.mark.parametrize(
    ("rows", "outputs", "width", "kind"),
    [
        (1, 4096, 4096, Gemv),
        (16, 14336, 4096, MmaGemm),
        (64, 14336, 4096, WgmmaGemm),
        (128, 7168, 16384, GroupedGemm),
        (8192, 4096, 4096, type(None)),
    ],
)
def test_the_choice_on_hopper(rows, outputs, width, kind):
    assert isinstance(routes.choose_linear(HOPPER, rows, outputs, width // 16, 2), kind)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
@pytest.mark.parametrize("itemsize", [2, 4])
def test_any_count_of_rows_draws_on_a_fixed_set_that_the_gpu_can_run(gpu, itemsize):
    chosen = {routes.choose_linear(gpu, rows, 14336, 256, itemsize) for rows in range(1, 3000, 7)} - {None}
    chosen = {replace(route, share=0) if isinstance(route, GroupedGemm) else route for route in chosen}
    assert chosen <= {*variants.routes_of(gpu, itemsize), routes.choose_grouped(gpu)}
    assert len(chosen) <= 10
    assert all(route.shared_bytes(itemsize) <= gpu.shared_bytes for route in chosen)
    assert any(isinstance(route, WgmmaGemm) for route in chosen) == (gpu is HOPPER and itemsize == 2)


@pytest.mark.gpu
def test_more_than_2_to_the_31_bytes_of_codes(large_gpu):
    part = random_weight(1024, 16384, "cuda")
    weight = nvfp4.NVFP4Tensor(
        part.codes.repeat(257, 1), part.scales.view(torch.uint8).repeat(257, 1), part.global_scale
    )
    for rows in (1, 16, 64, 4096):
        x = torch.randn(rows, 16384, device="cuda", dtype=torch.bfloat16)
        plain = reference.linear(x, exact(part), None, x.dtype)
        assert_accurate(nvfp4.linear(x, weight)[:, -1024:], reference.linear(x, exact(part)), plain)
    dense = weight.dequantize(torch.bfloat16)
    assert torch.equal(dense[-1024:], part.dequantize(torch.bfloat16))
    assert torch.equal(nvfp4.quantize(dense).codes[-1024:], nvfp4.quantize(dense[-1024:]).codes)


@pytest.mark.gpu
def test_more_than_65535_rows_and_matrices():
    check_linear(torch.randn(70000, 64, device="cuda", dtype=torch.bfloat16), random_weight(8, 64, "cuda"))
    operands = gemv_operands(3, 32, 70000, "cuda")
    assert torch.equal(nvfp4.gemv(*operands)[..., -9:], nvfp4.gemv(*(operand[..., -9:] for operand in operands)))


@pytest.mark.parametrize("extra", [1, 9])
def test_a_few_rows_beyond_whole_tiles_take_a_launch_of_their_own(kernel_device, monkeypatch, guard_bands, extra):
    parts = routes.choose_parts(HOPPER, 256 + extra, 14336, 257, 2)
    assert [(type(route), rows) for route, rows in parts] == [
        (WgmmaGemm, 256),
        (Gemv if extra == 1 else MmaGemm, extra),
    ]
    force(parts[0][0], 2, kernel_device, monkeypatch)
    monkeypatch.setattr(routes, "choose_parts", lambda *_: parts)
    check_linear(torch.randn(256 + extra, 256).to(kernel_device, torch.bfloat16), random_weight(40, 256, kernel_device))
