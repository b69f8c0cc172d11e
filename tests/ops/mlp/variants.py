"""Enumerate the family's routes and kernels for a GPU."""

from dataclasses import replace
from itertools import product

from ridgeline.ops.mlp import gemv_routes, routes
from ridgeline.ops.mlp.calls import UNGATED
from ridgeline.ops.mlp.kernels import elementwise, fused_gemv, gemm
from ridgeline.ops.mlp.routes import Mode, SkinnyGemm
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
    for packed, inputs in product((False, True), (4096, 8192) if exhaustive else [4096]):
        route = gemv_routes.choose(gpu, 1, inputs, packed, False)
        for element, activation in product(("bf16", "f16") if exhaustive else ["bf16"], (UNGATED, 1)):
            stream = "f32" if activation == UNGATED else element
            yield fused_gemv.kernel_for(route, element, stream, stream, packed, activation)
