"""Enumerate the family's kernels for a card."""

from ridgeline.hyena import routes
from ridgeline.hyena.kernels import fft, modal_filter
from ridgeline.hyena.kernels.filters import kernel_for
from ridgeline.hyena.routes import Features
from tests.common import ELEMENTS

EVO2 = {"short_taps": 3, "triples": True}
EVERY_OPTION = {"short_taps": 4, "short_bias": True, "masked": True, "masks_input": True, "flipped": True}


SIZES = [
    *((False, (blocks - 1) * routes.CHUNK + 1) for blocks in routes.FIR_BLOCKS),
    *((True, blocks * routes.CHUNK) for blocks in routes.MODAL_BLOCKS),
]


def tiled_kernels(card, element, modal, size, options=({}, EVO2, EVERY_OPTION)):
    features = Features(element, modal)
    if blocks := routes.blocks_for(features, size):
        yield kernel_for(routes.rows_route(card, features, blocks), features)
    for chosen in (features._replace(**changes) for changes in options):
        if blocks := routes.blocks_for(chosen, size):
            yield from (kernel_for(route, chosen) for route in routes.columns_routes(card, chosen, blocks))


def small_kernels():
    yield from (modal_filter.KERNEL, modal_filter.BACKWARD, fft.CONVOLVE, fft.CORRELATE)
    yield from (fft.window_kernel(e, last, end) for e in ELEMENTS for last in (False, True) for end in (False, True))
    yield from (kernel_for(routes.choose_step(n), Features("bf16", m)) for n in (7, 16, 128) for m in (False, True))
