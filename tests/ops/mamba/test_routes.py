"""Every route against the reference, forced and on both sides of its boundaries; and what the routing promises."""

from itertools import pairwise, product

import pytest
import torch

from ridgeline.ops.mamba import conv_routes, routes
from ridgeline.ops.mamba.conv_routes import ConvRoute
from ridgeline.ops.mamba.routes import ScanRoute, ScanShape, Tiling
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import ceil_div
from tests.common import ELEMENTS, GPUS, LAYOUTS
from tests.ops.mamba.common import check, conv_inputs, force, scan_inputs
from tests.ops.mamba.variants import CONSTANT, scan_features

H200 = GPUS[2]
BF16 = scan_features("bf16")
GENERAL = Tiling(8, 16, 4, 3)
MIXED = {"dtype": torch.bfloat16, "layout": "mixed"}


def plain_shape(batch, channels, length, states=16):
    return ScanShape(batch, channels, channels, length, batch, states)


def tilings(candidates):
    found = candidates(H200, BF16, plain_shape(8, 768, 33))
    return [
        pytest.param(each.tiling, id=f"{each.name}-{each.tiling.lanes_per_channel}-{each.tiling.warps}")
        for each in found
    ]


@pytest.fixture
def hopper(kernel_device):
    if devices.gpu(kernel_device).shared_bytes < H200.shared_bytes:
        pytest.skip("the GPU has too little shared memory for these routes")
    return kernel_device


@pytest.mark.parametrize("tiling", tilings(routes.forward_candidates))
def test_forward_tilings(hopper, monkeypatch, tiling):
    force(monkeypatch, forward=ScanRoute("forced", tiling), backward=ScanRoute("forced", GENERAL))
    channels = -(-(tiling.channels + 1) // 8) * 8  # aligned rows, with a whole channel tile and part of one
    check(scan_inputs((1, channels, 2 * tiling.chunk + 8), hopper, **MIXED))
    check(scan_inputs((1, 5, tiling.chunk + 3), hopper, **MIXED, sequences=3), [0, 9, tiling.chunk, tiling.chunk + 3])


@pytest.mark.parametrize("tiling", tilings(routes.backward_candidates))
def test_backward_tilings(hopper, monkeypatch, tiling):
    force(monkeypatch, forward=ScanRoute("forced", GENERAL), backward=ScanRoute("forced", tiling))
    length = tiling.chunk + 8 * (tiling.chunk == 128)  # the short route takes one chunk at most
    check(scan_inputs((1, tiling.channels + 8, length), hopper, **MIXED))
    check(scan_inputs((1, 5, length - 1), hopper, **MIXED, states=11, sequences=2), [0, 9, length - 1])


@pytest.mark.parametrize(("segments", "windows"), [(2, 1), (7, 1), (1, 4), (2, 3)])
def test_time_in_segments_and_windows(hopper, monkeypatch, segments, windows):
    forward = ScanRoute("forced", GENERAL, segments, 1, GENERAL)
    force(monkeypatch, forward=forward, backward=ScanRoute("forced", GENERAL, segments, windows, GENERAL))
    check(scan_inputs((2, 8, 700), hopper, **MIXED))
    check(scan_inputs((1, 8, 700), hopper, **MIXED, sequences=5), [0, 3, 3, 256, 690, 700])


def test_segments_and_windows_with_many_states_and_a_constant_matrix(hopper, monkeypatch):
    backward, aggregate = Tiling(8, 8, 2), Tiling(8, 16, 2)
    force(
        monkeypatch,
        forward=ScanRoute("", aggregate, 3, 1, aggregate),
        backward=ScanRoute("", backward, 2, 2, aggregate),
    )
    check(scan_inputs((1, 12, 500), hopper, states=19, B=2, C="constant"))


@pytest.mark.parametrize(
    ("layout", "span", "lanes"), [("time_contiguous", 16, 1), ("time_contiguous", 96, 4), ("channel_last", 48, 1)]
)
def test_conv_spans(kernel_device, monkeypatch, layout, span, lanes):
    def choose(gpu, features, *shape):
        return ConvRoute("forced", conv_routes.patch_for(gpu, features, shape[-1]), span, lanes)

    monkeypatch.setattr(conv_routes, "choose_conv", choose)
    for length in (span * 3 - 1, span * 3, span * 3 + 1):
        check(conv_inputs((3, 7, length), kernel_device, layout=layout))
    check(conv_inputs((1, 7, 301), kernel_device, layout=layout, sequences=4), [0, span, span + 1, 298, 301])


def boundaries(shapes):
    """Return the neighbours among `shapes` between which a route changes its kind."""

    def kind(shape):
        chosen = (choose(H200, BF16, plain_shape(*shape)) for choose in (routes.choose_forward, routes.choose_backward))
        return tuple((route.name, route.tiling) for route in chosen)

    return list({(kind(a), kind(b)): (a, b) for a, b in pairwise(shapes) if kind(a) != kind(b)}.values())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "pair",
    [
        *boundaries([(8, 768, length) for length in range(1, 400)]),
        *boundaries([(1, channels, 512) for channels in range(16, 9000, 16)]),
        *boundaries([(1, 256, length) for length in range(256, 3000)]),
    ],
    ids=str,
)
def test_both_sides_of_each_boundary(pair, layout):
    for shape in pair:
        check(scan_inputs(shape, "cuda", torch.bfloat16, layout))


@pytest.mark.parametrize(
    ("shape", "forward", "backward"),
    [
        ((8, 768, 33), "short", "short"),
        ((8, 768, 4096), "staged", "staged"),
        ((4, 768, 1024), "staged", "split"),
        ((1, 256, 65536), "split", "split"),
        ((8, 1536, 2048, 256), "general", "general"),
    ],
)
def test_the_routes_of_an_h200(shape, forward, backward):
    shape = plain_shape(*shape)
    features = BF16._replace(max_states=shape.states)
    assert (routes.choose_forward(H200, features, shape).name, routes.choose_backward(H200, features, shape).name) == (
        forward,
        backward,
    )


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_every_shape_has_a_route_that_fits_its_gpu(gpu):
    shapes = [(1, 1, 1), (0, 8, 5), (2, 8, 0), (1, 64, 10**6), (8, 4096, 2048), (65536, 2, 4)]
    for element, states, constant, shape in product(ELEMENTS, (8, 16, 64, 256), (False, True), shapes):
        features = scan_features(element, True, states)
        features = features._replace(B=CONSTANT, C=CONSTANT) if constant else features
        for kind, choose in (("forward", routes.choose_forward), ("backward", routes.choose_backward)):
            route = choose(gpu, features, plain_shape(*shape, states))
            assert routes.shared_bytes(kind, route.tiling, features) <= gpu.shared_bytes
            assert gpu is H200 or route.name == "general"


def test_lengths_and_batches_draw_on_a_few_kernels():
    shapes = [plain_shape(batch, 1536, length) for batch in (1, 2, 3, 8, 50) for length in range(1, 70000, 349)]
    assert len({routes.choose_forward(H200, BF16, shape).tiling for shape in shapes}) <= 6
    assert len({routes.choose_backward(H200, BF16, shape).tiling for shape in shapes}) <= 4


@pytest.mark.parametrize(("states", "warps"), [(16, 8), (64, 6)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_backward_pass_within_99_kib(kernel_device, monkeypatch, layout, states, warps):
    features = scan_features("bf16", layout == "channel_last", states)
    route = routes.choose_backward(GPUS[1], features, plain_shape(8, 1536, 2048, states))
    assert (route.tiling.warps * route.tiling.blocks_per_sm, route.tiling.stages) == (warps, 1)
    force(monkeypatch, backward=ScanRoute("forced", route.tiling))
    check(scan_inputs((1, route.tiling.channels + 8, 384), kernel_device, torch.bfloat16, layout, states=states))


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_windows_of_whole_chunks_keep_the_partial_sums_small(gpu):
    features, shape = scan_features("bf16", max_states=64), ScanShape(8, 1536, 1536, 2048, 8, 64)
    route = routes.choose_backward(gpu, features, shape)
    chunks, (_, partial_bytes) = shape.length // route.tiling.chunk, routes._windows(features, shape, route.tiling)
    assert partial_bytes / chunks * ceil_div(chunks, route.windows) <= 0.7 * 2 * 8 * 1536 * 2048
