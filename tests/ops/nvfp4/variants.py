"""Enumerate the family's routes and kernels for a GPU."""

from itertools import product

from ridgeline.ops.nvfp4 import routes
from ridgeline.ops.nvfp4.kernels import conversions, gemm, grouped
from ridgeline.runtime.device import BLACKWELL
from tests.common import ELEMENTS


def routes_of(gpu, itemsize):
    vectors = [routes.choose_gemv(gpu, 1, blocks) for blocks in (1, 64, 1024)] if itemsize == 2 else []
    return [*vectors, *(candidate.route for candidate in routes.candidates(gpu, itemsize))]


def fp4_hardware_kernels(gpu, exhaustive):
    if gpu.architecture < BLACKWELL:
        return
    for route, element in product(routes_of(gpu, 2)[0 if exhaustive else 2 : 3], ("bf16", "f16", "fp4")):
        yield from (
            gemm.kernel_for(route, element, grain, in_hardware=True) for grain in (16, 4, 1)[: 1 + 2 * exhaustive]
        )
    for options in (
        product(ELEMENTS, (False, True), (False, True), (0, 16, 128)) if exhaustive else [("bf16", False, False)]
    ):
        yield conversions.quantize_kernel(*options, in_hardware=True)


def kernels(gpu, exhaustive):
    yield grouped.ARRANGE
    yield from fp4_hardware_kernels(gpu, exhaustive)
    for element in ELEMENTS if exhaustive else ["bf16"]:
        yield from (conversions.amax_kernel(element), conversions.dequantize_kernel(element))
        yield from (conversions.quantize_kernel(element, *options) for options in product((False, True), repeat=2))
        rotations = product(conversions.FUSED_ROTATIONS, (0, 4)) if exhaustive else [(128, 1)]
        for rotation in rotations:
            yield conversions.amax_kernel(element, *rotation)
            yield from (
                conversions.quantize_kernel(element, both, both, *rotation) for both in (False, True)[: 1 + exhaustive]
            )
    for element, grain in product(("bf16", "f16"), (16, 4)) if exhaustive else [("bf16", 4)]:
        yield from (
            grouped.kernel_for(routes.choose_grouped(gpu), element, output, grain) for output in (element, "f32")
        )
        yield from (grouped.combine_kernel(term, element) for term in (element, "f32"))
    halves, singles = routes_of(gpu, 2), routes_of(gpu, 4)
    if exhaustive:
        wanted = [(route, element) for route in halves for element in ("bf16", "f16")]
        wanted += [(route, "f32") for route in singles] + [(route, "fp4") for route in halves[:3]]
        yield from (gemm.kernel_for(*pair, grain) for pair, grain in product(wanted, (16, 4, 1)))
        gated = product(wanted[:-3], (16, 1), (0, 1))
        yield from (gemm.kernel_for(*pair, grain, activation) for pair, grain, activation in gated)
        return
    yield from (gemm.kernel_for(halves[i], "bf16", 16, 0) for i in (1, 7, -1))
    yield from (gemm.kernel_for(route, "bf16", 16) for route in halves)
    yield from (gemm.kernel_for(route, "f32", 16) for route in singles)
    yield from (gemm.kernel_for(halves[1], "fp4", 1), gemm.kernel_for(halves[-1], "f16", 1))
