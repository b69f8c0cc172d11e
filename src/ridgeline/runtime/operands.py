"""Give kernels operands that they can read with wide loads, by copying the rare ones that they cannot."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.runtime.plans import Implementation, by_key

_LARGEST_STRIDE = 2**31 - 1  # in bytes


class Requirement(NamedTuple):
    """What a kernel asks of an operand."""

    alignment: int | None  # in bytes, of its address and of each row. With None it is always copied.
    # Views it as rows, with the contiguous axis last. Without this, all of it must be contiguous.
    as_rows: Callable[[Tensor], Tensor] | None = None
    copy: Callable[[Tensor], Tensor] = lambda tensor: tensor.clone(memory_format=torch.contiguous_format)
    apart: bool = False  # its rows must not overlap


def _has_layout(tensor: Tensor, requirement: Requirement) -> bool:
    if requirement.alignment is None:
        return False
    if requirement.as_rows is None:
        return tensor.is_contiguous()
    try:
        matrix = requirement.as_rows(tensor)
    except RuntimeError:  # no view has that shape
        return False
    item, (rows, columns) = matrix.element_size(), matrix.shape[-2:]
    *outer_bytes, inner_bytes = (s * item if n > 1 else 0 for n, s in zip(matrix.shape, matrix.stride(), strict=True))
    least_pitch = columns * item if requirement.apart else 0
    is_dense = columns == 1 or inner_bytes == item
    is_aligned = all(stride % requirement.alignment == 0 for stride in outer_bytes)
    pitch_fits = rows == 1 or least_pitch <= outer_bytes[-1] <= _LARGEST_STRIDE
    return is_dense and is_aligned and pitch_fits


def map_arguments(call: Any, change: Callable[[Any], Any], plan: Callable[[Any], Any]) -> Implementation:
    """Return what runs `change(call)`, for a change that every such call needs."""
    run = plan(change(call))
    return lambda call: run(change(call))


def ensure_layout(
    call: Any, requirements: Mapping[str, Requirement], plan: Callable[[Any], Implementation]
) -> Implementation:
    """Return `plan(call)`, but for operands with the wrong layout or address, which are copied on each call."""
    wanted = {call._fields.index(name): each for name, each in requirements.items() if getattr(call, name) is not None}
    alignments = [(i, each.alignment if _has_layout(call[i], each) else None) for i, each in wanted.items()]

    def unfit_operands(call: Any) -> tuple[int, ...]:
        unfit: tuple[int, ...] = ()
        for i, alignment in alignments:  # a comprehension would cost the host more
            if alignment is None or call[i].data_ptr() % alignment:
                unfit += (i,)
        return unfit

    def plan_with_copies(call: Any, unfit: tuple[int, ...]) -> Implementation:
        def copied(call: Any) -> Any:
            return call._replace(**{call._fields[i]: wanted[i].copy(call[i]) for i in unfit})

        return map_arguments(call, copied, plan) if unfit else plan(call)

    return by_key(unfit_operands, plan_with_copies)
