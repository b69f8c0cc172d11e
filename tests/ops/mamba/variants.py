"""Enumerate the family's kernels for a GPU."""

from itertools import product

from ridgeline.ops.mamba import conv_routes, mixer_step, routes
from ridgeline.ops.mamba.conv_routes import ConvFeatures
from ridgeline.ops.mamba.kernels import conv, scan, steps
from ridgeline.ops.mamba.routes import MatrixKind, ScanFeatures, ScanShape
from ridgeline.runtime import reduction

CONSTANT = MatrixKind("f32", "CONSTANT")


def scan_features(element, channel_last=False, max_states=16):
    matrix = MatrixKind(element, "STATE_CONTIGUOUS" if channel_last else "TIME_CONTIGUOUS")
    return ScanFeatures(element, max_states, matrix, matrix, True, *[channel_last] * 4)


def scan_kernels(gpu, features):
    """Yield the kernels of every route that some shape takes."""
    found = set()
    for batch, channels, length in product((1, 4, 8, 64), (64, 768, 1536, 4096), (33, 192, 2048, 65536)):
        shape = ScanShape(batch, channels, channels, length, batch, features.max_states)
        for choose, kind, aggregate in (
            (routes.choose_forward, "forward", "aggregate"),
            (routes.choose_backward, "backward", "reverse_aggregate"),
        ):
            route = choose(gpu, features, shape)
            found |= {(kind, route.tiling), *([(aggregate, route.aggregate)] if route.aggregate else [])}
    return [scan.kernel_for(kind, tiling, features) for kind, tiling in sorted(found, key=repr)]


def conv_kernels(gpu, element, taps, packed, weight=None):
    for (channel_last, odd), backward in product(((False, False), (True, False), (True, True)), (False, True)):
        features = ConvFeatures(
            element, weight or element, weight or element, taps, True, channel_last, packed and backward, backward, odd
        )
        patches = dict.fromkeys(conv_routes.patch_for(gpu, features, length) for length in (1, 65536))
        yield from (conv.kernel_for(patch, features) for patch in patches)


def kernels(gpu, exhaustive):
    yield from (reduction.NARROW, reduction.DEEP, steps.CONV, steps.scan_kernel("bf16", 4), *conv.STATES, conv.STARTS)
    sizes = [(160, 40), *([(48, 12), (64, 16), (96, 24), (128, 32)] if exhaustive else [])]  # Mamba's released ones
    for element, scans, size in product(("bf16", "f16") if exhaustive else ("bf16",), (False, True), sizes):
        yield mixer_step.kernel_for(element, scans, *size)
    if not exhaustive:
        yield from scan_kernels(gpu, scan_features("bf16", channel_last=True))
        yield from conv_kernels(gpu, "bf16", 4, False)
        return
    for element in ("bf16", "f16", "f32"):
        for channel_last, max_states in ((False, 16), (True, 16), (True, 8), (False, 64), (True, 256)):
            yield from scan_kernels(gpu, scan_features(element, channel_last, max_states))
        yield from scan_kernels(gpu, scan_features(element, True)._replace(delta_last=False))
        yield from scan_kernels(gpu, scan_features(element, max_states=256)._replace(B=CONSTANT, C=CONSTANT))
        yield from conv_kernels(gpu, element, 4, False, weight="f32")  # as under autocast
        for taps, packed in ((2, False), (4, False), (4, True), (8, True)):
            yield from conv_kernels(gpu, element, taps, packed)
