"""What a family tells the benchmark about one measurement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ridgeline.bench.timing import ROUNDS

Results = Tensor | Sequence[Tensor]
# Each prepares an installed baseline on the same inputs, and returns its call.
Baselines = dict[str, Callable[[], Callable[[], Any]]]


def for_reference(tensor: Tensor) -> Tensor:
    """Move a tensor to where float64 exists, which on MPS it does not."""
    return tensor if tensor.is_cuda else tensor.cpu()


@dataclass(frozen=True)
class Instance:
    """A case on one set of random inputs."""

    run: Callable[[], Results]
    # The right result when every elementwise step is rounded to a dtype. A step matches it on its first call.
    reference: Callable[[torch.dtype], Results]
    route: str
    baselines: Baselines = field(default_factory=dict)
    decode: Callable[[Any], Results] = field(default=lambda results: results)  # gives the values that results stand for


@dataclass(frozen=True)
class Case:
    name: str
    dtype: torch.dtype
    shape: dict[str, int]
    moved_bytes: int  # that must be read and written
    build: Callable[[torch.device], Instance]
    target: float | None = None  # the most that time / roofline should be on an H200
    exponentials: int = 0  # that must be computed, which can take longer than the bytes
    interleaved: bool = False  # time it in turns with its baselines, since GEMMs slow down as the GPU warms
    rounds: int = ROUNDS
    baseline_target: float | None = None  # the least that a baseline's time over Ridgeline's should be on an H200
    # The `name` of an earlier case, and the `limit` on this one's time over roofline as a multiple of that one's.
    neighbour: dict[str, Any] | None = None
