"""A pure function from a convolution's shape, its dtype and the card to a route."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ridgeline.mamba.routes import ELEMENT_BYTES
from ridgeline.runtime.device import Card
from ridgeline.runtime.launch import WARP, ceil_div, next_power_of_two

THREADS = 128
MAX_PATCH_TAPS = 8
_TUNED_TAPS = 4
_WIDE_SPAN = 4096


class ConvFeatures(NamedTuple):
    """What conv.cu is compiled for."""

    element: str
    weight: str
    bias: str
    taps: int
    silu: bool
    channel_last: bool
    packed: bool
    backward: bool


@dataclass(frozen=True)
class Patch:
    """A thread works on `rows` channels by `steps` steps at once."""

    rows: int
    steps: int
    resident_blocks: int


@dataclass(frozen=True)
class ConvRoute:
    """Each row is cut into spans of `span_steps`, and `time_lanes` threads share a span."""

    name: str
    patch: Patch | None
    span_steps: int
    time_lanes: int = 1


# By (channel-last, backward): the patch for 16-bit elements, and the most patches that a thread walks.
# Long walks spread a thread's start, and its part of the weights' gradient, over more work; short ones end together.
_TUNED = {
    (False, False): (Patch(1, 16, 9), 2),
    (False, True): (Patch(1, 16, 4), 8),
    (True, False): (Patch(2, 8, 7), 4),
    (True, True): (Patch(2, 16, 3), 16),
}


def patch_for(card: Card, features: ConvFeatures) -> Patch:
    patch = _TUNED[features.channel_last, features.backward][0]
    if ELEMENT_BYTES[features.element] == 4 or features.taps > _TUNED_TAPS:
        return Patch(patch.rows, 8, 2 if features.backward else 4)
    # At their tuned residency the patches have no register to spare for packing, or for another target's code.
    is_tuned = card.architecture == 90 and not features.packed
    return patch if is_tuned else Patch(patch.rows, patch.steps, max(patch.resident_blocks * 2 // 3, 2))


def choose_conv(card: Card, features: ConvFeatures, batch: int, channels: int, length: int) -> ConvRoute:
    if features.taps > MAX_PATCH_TAPS:
        return ConvRoute("wide", None, _WIDE_SPAN)
    patch, walk = patch_for(card, features), _TUNED[features.channel_last, features.backward][1]
    patches = ceil_div(length, patch.steps)
    lanes = 1 if features.channel_last else min(next_power_of_two(patches // 2), WARP)
    threads = card.multiprocessors * patch.resident_blocks * THREADS
    walk = min(walk, next_power_of_two(batch * ceil_div(channels, patch.rows) * patches // threads))
    return ConvRoute("columns" if features.channel_last else "rows", patch, walk * lanes * patch.steps, lanes)
