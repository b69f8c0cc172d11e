"""Give kernels operands that they can read with wide loads, by copying the rare ones that they cannot."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.runtime.plans import Implementation

_LARGEST_STRIDE = 2**31 - 1  # in bytes


class Requirement(NamedTuple):
    """What a kernel asks of an operand."""

    alignment: int  # in bytes, of its address and of each line
    # Its lines, with the contiguous axis last. Without this, all of it must be contiguous.
    lines: Callable[[Tensor], Tensor] | None = None
    copy: Callable[[Tensor], Tensor] = lambda tensor: tensor.clone(memory_format=torch.contiguous_format)
    apart: bool = False  # its lines must not overlap


def _has_layout(tensor: Tensor, requirement: Requirement) -> bool:
    if requirement.lines is None:
        return tensor.is_contiguous()
    try:
        lines = requirement.lines(tensor)
    except RuntimeError:  # no view has that shape
        return False
    *outer, inner = (
        stride * lines.element_size() * (size > 1) for size, stride in zip(lines.shape, lines.stride(), strict=True)
    )
    aligned = all(stride % requirement.alignment == 0 for stride in outer)
    apart = (
        lines.shape[-2] == 1
        or lines.shape[-1] * lines.element_size() * requirement.apart <= outer[-1] <= _LARGEST_STRIDE
    )
    return aligned and apart and (lines.shape[-1] == 1 or inner == lines.element_size())


def map_arguments(call: Any, change: Callable[[Any], Any], plan: Callable[[Any], Any]) -> Implementation:
    """Return what runs `change(call)`, for a change that every such call needs."""
    run = plan(change(call))
    return lambda call: run(change(call))


def ensure_layout(
    call: Any, requirements: Mapping[str, Requirement], plan: Callable[[Any], Implementation]
) -> Implementation:
    """Return `plan(call)`, but for operands with the wrong layout or address, which are copied on each call."""
    fields = [
        (call._fields.index(name), requirement)
        for name, requirement in requirements.items()
        if getattr(call, name) is not None
    ]
    # Zero stands for an operand that no address can save.
    alignments = [(i, requirement.alignment * _has_layout(call[i], requirement)) for i, requirement in fields]
    plans: dict[tuple[int, ...], Implementation] = {}

    def run(call: Any) -> list[Tensor]:
        unfit: tuple[int, ...] = ()
        for i, alignment in alignments:
            if not alignment or call[i].data_ptr() % alignment:
                unfit += (i,)
        if unfit:
            call = call._replace(
                **{call._fields[i]: requirement.copy(call[i]) for i, requirement in fields if i in unfit}
            )
        if unfit not in plans:
            plans[unfit] = plan(call)
        return plans[unfit](call)

    return run
