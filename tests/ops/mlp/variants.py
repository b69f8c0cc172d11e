"""Enumerate the family's routes and kernels for a GPU."""

from dataclasses import replace
from itertools import product

from ridgeline.ops.mlp import gemv_routes, routes
from ridgeline.ops.mlp.calls import UNGATED
from ridgeline.ops.mlp.experts import plans, router
from ridgeline.ops.mlp.experts import routes as expert_routes
from ridgeline.ops.mlp.kernels import elementwise, fused_gemv, gemm
from ridgeline.ops.mlp.routes import Mode, SkinnyGemm
from ridgeline.ops.nvfp4.kernels import grouped
from ridgeline.ops.nvfp4.routes import choose_grouped
from ridgeline.runtime.device import BLACKWELL
from tests.common import ELEMENTS

ROWS = (1, 9, 17, 33, 65, 129, 256, 512, 1024, 1152, 2048, 8192)
WIDTHS = (64, 512, 1024, 2048, 3072, 4096, 8192, 11008, 14336, 18944)


def routes_of(gpu, mode, itemsize):
    """Return those that a grid of shapes reaches, and the other cluster size of those that have two."""
    shapes = product(ROWS, WIDTHS, (512, 4096), [itemsize], (True, False))
    found = {routes.choose(gpu, mode, *shape) for shape in shapes} - {None}
    return sorted(found | {replace(route, cluster=1) for route in found if not isinstance(route, SkinnyGemm)}, key=repr)


def kernels(gpu, exhaustive):
    if exhaustive:
        for mode, element, activation, whole in product(Mode, ELEMENTS, range(5), (True, False)):
            if mode is not Mode.LINEAR:
                yield elementwise.kernel_for(mode, element, activation, whole)
            for route in routes_of(gpu, mode, 4 if element == "f32" else 2):
                is_ragged = not isinstance(route, SkinnyGemm) and mode is not Mode.BACKWARD
                if (whole or is_ragged) and (mode is not Mode.LINEAR or activation == 0):
                    yield gemm.kernel_for(route, mode, element, activation, whole)
        return
    # GELU needs the most registers.
    yield from (elementwise.kernel_for(mode, "bf16", 1, True) for mode in (Mode.GATE_UP, Mode.BACKWARD))
    for mode, element in ((Mode.GATE_UP, "bf16"), (Mode.BACKWARD, "bf16"), (Mode.LINEAR, "f32")):
        for route in routes_of(gpu, mode, 4 if element == "f32" else 2):
            yield gemm.kernel_for(route, mode, element, 1, True)


def gemv_kernels(gpu, exhaustive):
    for format, inputs in product(("dense", "fp8", "nvfp4"), (4096, 8192) if exhaustive else [4096]):
        route = gemv_routes.choose(gpu, 1, inputs, format, True)
        for element, activation in product(("bf16", "f16") if exhaustive else ["bf16"], (UNGATED, 1)):
            stream = "f32" if activation == UNGATED else element
            yield fused_gemv.kernel_for(route, element, stream, stream, format, activation)
    for format in ("dense", "fp8", "nvfp4") if exhaustive else ["nvfp4"]:
        yield fused_gemv.kernel_for(gemv_routes.choose(gpu, 1, 16384, format, False), *["bf16"] * 3, format, UNGATED)
    widest = gemv_routes.choose(gpu, 1, 8192, "dense", True)
    yield fused_gemv.kernel_for(widest, "bf16", "f32", "bf16", "dense", UNGATED, stores_normed=True)


def expert_kernels(gpu, exhaustive):
    yield from map(plans.sort_kernel, (False, True))
    yield router.kernel_for("bf16", 32)
    shapes = [expert_routes.Shape(tokens, 8, 128, 2048, 768, 2048, 2) for tokens in ((1, 2, 8) if exhaustive else [1])]
    for element, grain in product(("bf16", "f16"), (16, 4, 1)) if exhaustive else [("bf16", 16), ("bf16", 4)]:
        for matrices in (1, 2) if exhaustive or grain == 4 else [2]:
            if grain > 1:
                yield grouped.kernel_for(choose_grouped(gpu), element, element, grain, matrices, 1)
            for up, down in (expert_routes.choose_gemvs(gpu, shape) for shape in shapes):
                yield plans.gemv_kernel(up, element, grain, matrices, 1, gpu.architecture >= BLACKWELL)
                yield from (
                    [plans.gemv_kernel(down, element, grain, in_hardware=gpu.architecture >= BLACKWELL)]
                    if matrices == 2
                    else []
                )
