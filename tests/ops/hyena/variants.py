"""Enumerate the family's kernels for a GPU."""

from itertools import product

import torch

from ridgeline.ops.hyena import backward_routes, fft_routes, routes
from ridgeline.ops.hyena.kernels import backward, batched_step, fft, modal_filter, short_block
from ridgeline.ops.hyena.kernels.filters import kernel_for
from ridgeline.ops.hyena.routes import Features
from tests.common import ELEMENTS

EVO2 = {"short_taps": 3, "triples": True}
EVERY_OPTION = {"short_taps": 4, "short_bias": True, "masked": True, "masks_input": True, "flipped": True}
SHIFTED = EVO2 | {"shifted": True}
OPTIONS = ({}, EVO2, EVERY_OPTION, SHIFTED, {"shifted": True}, {"valued": False})


SIZES = [
    *((False, (blocks - 1) * routes.CHUNK + 1) for blocks in routes.FIR_BLOCKS),
    *((True, blocks * routes.CHUNK) for blocks in routes.MODAL_BLOCKS),
]


def _fitting(gpu, element, modal, size, options):
    for changes in options:
        features = Features(element, modal)._replace(**changes)
        has_room = not features.shifted or backward_routes.has_room_for_shifts(gpu, features, size)
        if has_room and (blocks := routes.blocks_for(features, size)):
            yield features, blocks


def _forward_routes(gpu, features, blocks):
    rows = [] if features.short_taps or features.shifted else [routes.time_contiguous_route(gpu, features, blocks)]
    return rows + routes.channel_last_routes(gpu, features, blocks)


def tiled_kernels(gpu, element, modal, size, options=OPTIONS):
    for features, blocks in _fitting(gpu, element, modal, size, options):
        yield from (kernel_for(route, features) for route in _forward_routes(gpu, features, blocks))


def training_kernels(gpu, element, modal, size, options=OPTIONS, channel_tiles=None):
    """The backward kernels, and the forward ones for packed sequences, checkpoints and aggregates."""
    for features, blocks in _fitting(gpu, element, modal, size, options):
        for route in _forward_routes(gpu, features, blocks)[:channel_tiles]:
            if varlen := routes.varlen(route, gpu, features):
                yield kernel_for(varlen, features)
            if route.name == "time_contiguous":
                batched = routes.batched(route, gpu, routes.Shape(4096, 4096, 256, size))
                yield from (
                    kernel_for(batched, features, saves_checkpoints, saves_checkpoints)
                    for saves_checkpoints in sorted({False, modal})
                )
            if modal:
                yield from (
                    kernel_for(route, features, True),
                    kernel_for(route, features, not features.short_taps, True),
                )
        layouts = (True,) if features.short_taps or features.shifted else (False, True)
        for route in [r for last in layouts for r in backward_routes.kernel_routes(gpu, features, blocks, last)][
            :channel_tiles
        ]:
            yield from (backward.kernel_for(route, features, states_only) for states_only in sorted({False, modal}))


def small_kernels():
    yield from (modal_filter.KERNEL, modal_filter.BACKWARD)
    yield from (kernel_for(routes.choose_step(n), Features("bf16", m)) for n in (7, 16, 128) for m in (False, True))
    yield from (batched_step.kernel_for(torch.bfloat16, size == 16, size) for size in (7, 16, 128))


def short_block_kernels(gpu, exhaustive):
    for element in ("bf16", "f16") if exhaustive else ("bf16",):
        shape = backward_routes.Shape(1, 4096, 8192, 7)
        route = backward_routes.choose_short_block(gpu, Features(element, False, **EVO2), shape)
        yield short_block.kernel_for(element, False, route.stages, route.blocks_per_sm)


def fft_kernels(gpu, exhaustive):
    """By default those that need the most registers."""
    ways = (False, True) if exhaustive else (True,)
    yield from fft.MIDDLE
    elements = [None, *((e, h) for e in ELEMENTS for h in ELEMENTS)] if exhaustive else [None, ("bf16", "f32")]
    for points in fft_routes.CORE_POINTS[0 if exhaustive else -1 :]:
        yield from (fft.core_kernel(gpu, points, way, pair) for pair in elements for way in ways)
    for way in (False, True):
        if fft_routes.WIDE_POINTS in fft_routes.fused_points(gpu, way):
            yield from (fft.core_kernel(gpu, fft_routes.WIDE_POINTS, way, pair) for pair in elements[1:])
    edges = (
        product(fft_routes.EDGE_RADICES, ELEMENTS, (False, True))
        if exhaustive
        else [(16, "bf16", False), (32, "f32", True)]
    )
    shapes = list(product((0, 4096), (False, True))) if exhaustive else [(4096, True)]
    yield from (fft.edge_kernel(gpu, *edge, inverse, *sizes) for edge in edges for inverse in ways for sizes in shapes)
