"""A pure function from a convolution's shape, its dtype and the GPU to a route."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ridgeline.ops.mamba.routes import ELEMENT_BYTES, MEASURED_ARCHITECTURE
from ridgeline.runtime.device import Gpu
from ridgeline.runtime.launch import WARP, ceil_div, next_power_of_two

THREADS = 128
MAX_PATCH_TAPS = 8
_TUNED_TAPS = 4
_LONG_ROW = 2048
_LEAST_RANGE, _MOST_RANGES = 16, 2**31  # conv.cu numbers the ranges of all rows in 32 bits


class ConvFeatures(NamedTuple):
    """What conv.cu is compiled for."""

    element: str
    weight: str
    bias: str
    taps: int
    silu: bool
    channel_last: bool
    packed: bool  # only backward
    backward: bool
    odd: bool = False  # channel-last rows are an odd number of elements wide, or apart


@dataclass(frozen=True)
class Patch:
    """A thread works on `rows` channels by `steps` steps at once."""

    rows: int
    steps: int
    blocks_per_sm: int
    l2_prefetch_distance: int = 0  # patches that it asks L2 for ahead of time


@dataclass(frozen=True)
class ConvRoute:
    """Each row is cut into ranges of `range_steps`, and `time_lanes` threads share a range."""

    name: str
    patch: Patch
    range_steps: int
    time_lanes: int = 1


# By (bytes of an element, channel-last, backward): the patch, and the most patches that a thread takes. Long ranges
# spread a thread's start, and its partial sum of the weights' gradient, over more work; short ones end together.
_TUNED = {
    (2, False, False): (Patch(1, 16, 9), 2),
    (2, False, True): (Patch(1, 16, 4), 8),
    (2, True, False): (Patch(2, 16, 6), 2),
    (2, True, True): (Patch(2, 16, 3), 16),
    (4, False, False): (Patch(1, 8, 6), 2),
    (4, False, True): (Patch(1, 16, 3), 8),
    (4, True, False): (Patch(2, 8, 5), 2),
    (4, True, True): (Patch(2, 8, 3), 16),
}


_ODD = {False: (Patch(1, 16, 6), 2), True: (Patch(1, 16, 4), 8)}  # by backward
_LONG_SINGLE_BACKWARD = (
    Patch(1, 8, 4, l2_prefetch_distance=3),
    16,
)  # whose loads are too few to hide the memory's latency


def _tuned(features: ConvFeatures, length: int) -> tuple[Patch, int]:
    if features.odd:
        return _ODD[features.backward]
    if features.element == "f32" and features.backward and not features.channel_last and length >= _LONG_ROW:
        return _LONG_SINGLE_BACKWARD
    return _TUNED[ELEMENT_BYTES[features.element], features.channel_last, features.backward]


def patch_for(gpu: Gpu, features: ConvFeatures, length: int) -> Patch:
    """At their tuned blocks per SM the patches have no register to spare for anything else."""
    patch = _tuned(features, length)[0]
    if features.taps > _TUNED_TAPS:
        return Patch(patch.rows, 8, 2 if features.backward else 3)
    if gpu.architecture != MEASURED_ARCHITECTURE or (features.packed and features.element != "bf16"):
        return replace(patch, blocks_per_sm=patch.blocks_per_sm * 2 // 3)
    if features.element == "f16" and not features.backward:  # unpacking needs more of them
        return replace(patch, blocks_per_sm=patch.blocks_per_sm - 1)
    return patch


def choose_conv(gpu: Gpu, features: ConvFeatures, batch: int, channels: int, length: int) -> ConvRoute | None:
    """Return None for what conv.cu cannot take."""
    if features.taps > MAX_PATCH_TAPS or batch * channels * ceil_div(length, _LEAST_RANGE) >= _MOST_RANGES:
        return None
    patch, patches_per_thread = patch_for(gpu, features, length), _tuned(features, length)[1]
    patches = ceil_div(length, patch.steps)
    lanes = 1 if features.channel_last else min(next_power_of_two(patches // 2), WARP)
    threads = gpu.sm_count * patch.blocks_per_sm * THREADS
    patches_per_thread = min(
        patches_per_thread, next_power_of_two(batch * ceil_div(channels, patch.rows) * patches // threads)
    )
    return ConvRoute(
        "channel_last" if features.channel_last else "time_contiguous",
        patch,
        patches_per_thread * lanes * patch.steps,
        lanes,
    )
