"""How decode attention divides heads and keys among CTAs. The lengths are on the device, so they play no part."""

from __future__ import annotations

from dataclasses import dataclass

from ridgeline.runtime.device import Gpu
from ridgeline.runtime.launch import FRAGMENT, WARP, ceil_div, next_power_of_two

THREADS = 256
_BYTES_IN_FLIGHT = {1: 64, 2: 64, 3: 48, 4: 48}  # of a lane's keys, by the heads whose accumulators it holds too
_MOST_HEADS, _MOST_CAPPED_HEADS = max(_BYTES_IN_FLIGHT), 2  # tanh takes registers too
_LARGEST_HEAD = WARP * FRAGMENT
_CTAS_PER_SM = 2
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Route:
    lanes: int  # of a key
    heads: int  # query heads of a CTA
    unroll: int  # keys that a lane has in flight

    @property
    def shared_bytes(self) -> int:
        """Return a bound on the size of `Shared` in decode.cu."""
        dim, slots = self.lanes * FRAGMENT, THREADS // self.lanes
        return _FLOAT_BYTES * ((self.heads + 2) * dim + slots * self.heads * (dim + 2) + FRAGMENT)


def why_no_kernel(dim: int) -> str | None:
    if dim % FRAGMENT or dim > _LARGEST_HEAD:
        return f"the kernel takes heads of up to {_LARGEST_HEAD} values in multiples of {FRAGMENT}, got {dim}"
    return None


def choose(gpu: Gpu, rows: int, query_heads: int, group: int, dim: int, itemsize: int, softcap: bool) -> Route:
    """Until the GPU is full each query head has a CTA, and those of a group share their keys through L2."""
    most = _MOST_CAPPED_HEADS if softcap else _MOST_HEADS
    heads = 1 if rows * query_heads <= gpu.sm_count else ceil_div(group, ceil_div(group, most))
    return Route(next_power_of_two(ceil_div(dim, FRAGMENT)), heads, _BYTES_IN_FLIGHT[heads] // (FRAGMENT * itemsize))


def splits(gpu: Gpu, tiles: int) -> int:
    """Return the most parts that the keys are split into. Each of the `tiles` is a CTA's heads of one row."""
    return max(_CTAS_PER_SM * gpu.sm_count // tiles, 1)
