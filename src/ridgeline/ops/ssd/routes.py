"""Pure functions from a scan's shape and the GPU to its route."""

from __future__ import annotations

from typing import NamedTuple

from ridgeline.runtime.device import HOPPER, Gpu
from ridgeline.runtime.launch import ceil_div

CHUNK = 64  # steps, and the channels and states of a box
BOX_BYTES, STEPS_BYTES = 2 * CHUNK * CHUNK, 5 * 4 * CHUNK
_STATES, _VECTOR = (64, 128, 256), 8
_SMALL_BYTES, _BOX_ALIGNMENT = 512, 1024  # barriers, addresses and the like
_MOST_ROWS = 2**31 - 2 * CHUNK  # and columns, which TMA counts in 32 bits
_FEWEST_SEGMENTS, _MOST_SEGMENTS, _FEWEST_SEGMENT_CHUNKS = 3, 32, 4


class Shape(NamedTuple):
    sequences: int
    chunks: int  # of all sequences
    heads: int
    channels: int
    groups: int
    states: int

    @property
    def slices(self) -> int:
        return ceil_div(self.channels, CHUNK)


def _shared_bytes(boxes: int, tables: int) -> int:
    return boxes * BOX_BYTES + ceil_div(tables * STEPS_BYTES + _SMALL_BYTES, _BOX_ALIGNMENT) * _BOX_ALIGNMENT


class Route(NamedTuple):
    states: int  # padded
    uses_wgmma: bool
    segments: int  # of each sequence
    width: int  # states that a CTA of gradients.cu takes
    stages: int  # of that kernel
    share: int  # slices of heads that such a CTA takes

    def scan_bytes(self, outputs: bool, stages: int) -> int:
        stage = (2 if outputs else 1) * (1 + self.states // CHUNK)
        return _shared_bytes(stages * stage + (1 if outputs and self.uses_wgmma else 0), stages)

    def scan_stages(self, gpu: Gpu, outputs: bool) -> int:
        """Off Hopper, a second CTA on the SM is worth more than a second stage."""
        one, two = (min(gpu.blocks_that_fit(self.scan_bytes(outputs, stages)), 2) for stages in (1, 2))
        return 1 if one > two and not self.uses_wgmma else 2

    @property
    def gradients_bytes(self) -> int:
        return _shared_bytes((self.stages + 1) * 2 * (1 + self.width // CHUNK), self.stages)


def choose(gpu: Gpu, shape: Shape, itemsize: int) -> Route | None:
    """Return None where PyTorch's GEMMs are to run the chunks."""
    if itemsize != 2 or 0 in shape or shape.channels % _VECTOR or shape.states % _VECTOR or shape.states > _STATES[-1]:
        return None
    if max(shape.chunks * CHUNK, shape.heads * shape.channels, shape.groups * shape.states) > _MOST_ROWS:
        return None
    states, is_hopper = next(size for size in _STATES if size >= shape.states), gpu.architecture == HOPPER
    # A first pass over the segments costs about half of the second, so a cut in two gains nothing.
    room = 2 * gpu.sm_count // (shape.sequences * shape.heads * shape.slices)
    segments = min(room, _MOST_SEGMENTS, shape.chunks // shape.sequences // _FEWEST_SEGMENT_CHUNKS)
    width, members = min(states, 128 if is_hopper else 64), shape.heads // shape.groups * shape.slices
    shares = max(gpu.sm_count // (shape.chunks * shape.groups * states // width), 1)
    route = Route(
        states, is_hopper, segments if segments >= _FEWEST_SEGMENTS else 1, width, 3, ceil_div(members, shares)
    )
    return route if route.gradients_bytes <= gpu.shared_bytes else route._replace(stages=2)
