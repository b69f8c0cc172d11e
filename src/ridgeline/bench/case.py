"""What a family tells the benchmark about one measurement."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Instance:
    """A case on one set of random inputs."""

    run: Callable[[], Tensor]
    # The right result when every elementwise step is rounded to a dtype. A step matches it on its first call.
    reference: Callable[[torch.dtype], Tensor]
    route: str
    # Each prepares an installed peer on the same inputs, and returns its call.
    peers: dict[str, Callable[[], Callable[[], Any]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    name: str
    dtype: torch.dtype
    shape: dict[str, int]
    moved_bytes: int  # that must be read and written
    build: Callable[[torch.device], Instance]
    target: float | None = None  # the most that time / floor should be on an H200
