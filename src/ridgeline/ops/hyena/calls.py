"""The arguments of each internal operation, and the shapes, dtypes and layouts of its results."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ridgeline.runtime import autograd
from ridgeline.runtime.layouts import count_sequences, empty_sequence, working_dtype

CHECKPOINT_STEPS = 192  # as in tile.cuh


class FilterCall(NamedTuple):
    """y = x2 * (filter(u) + skip * u + bias) with u = x1 * v, or with u = x1 and no gate."""

    x1: Tensor  # (batch, channels, length), or (batch, channels) for a step
    x2: Tensor | None
    v: Tensor | None
    weights: Tensor  # taps, or the residues of `log_poles`
    log_poles: Tensor | None = None
    skip: Tensor | None = None
    state: Tensor | None = None
    want_state: bool = False
    cu_seqlens: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    reverse: bool = False  # the last tap is the current token


class BlockCall(NamedTuple):
    """A short filter over the projection, its split into the streams x2, x1 and v, and a `FilterCall`."""

    z: Tensor  # (batch, length, 3 * channels), or (batch, 3 * channels) for a step
    short_weight: Tensor  # (3 * channels, K), last tap current
    short_bias: Tensor | None
    weights: Tensor
    log_poles: Tensor | None
    skip: Tensor | None
    head_size: int  # the streams alternate in runs of this many columns...
    interleaved: bool  # ...after every third column has been gathered
    short_state: Tensor | None = None
    state: Tensor | None = None
    want_state: bool = False
    cu_seqlens: Tensor | None = None
    mask: Tensor | None = None
    masks_input: bool = True  # padding is zeroed before the short filter too
    flipped: bool = False  # x1 comes before x2
    reverse: bool = False


class FftCall(NamedTuple):
    u: Tensor
    h: Tensor
    skip: Tensor | None = None
    gate: Tensor | None = None


class ValuedFftCall(NamedTuple):
    """An `FftCall` on u * v."""

    u: Tensor
    h: Tensor
    skip: Tensor | None
    gate: Tensor | None
    v: Tensor | None


class ModalFilterCall(NamedTuple):
    residues: Tensor
    log_poles: Tensor
    length: int
    times: Tensor | None = None  # in place of 0, 1, 2, ...


TrainingBlockCall = autograd.training_call(BlockCall)  # a modal block that also returns its checkpoints
FilterBackwardCall = autograd.backward_call(FilterCall, "dy", "dfinal")
BlockBackwardCall = autograd.backward_call(BlockCall, "dy", "dshort_final", "dfinal", "checkpoints")
FftBackwardCall = autograd.backward_call(FftCall, "dy")
ModalFilterBackwardCall = autograd.backward_call(ModalFilterCall, "dy")


def as_filter(call: FftCall) -> FilterCall:
    return FilterCall(call.u, call.gate, None, call.h, skip=call.skip)


def empty_state(x: Tensor, sequences: int, channels: int, weights: Tensor, log_poles: Tensor | None) -> Tensor:
    if log_poles is None:
        return x.new_empty((sequences, channels, weights.shape[1] - 1))
    return x.new_empty((sequences, channels, weights.shape[1]), dtype=working_dtype(x))


def filter_results(call: FilterCall) -> list[Tensor]:
    x = call.x1
    if not call.want_state:
        return [empty_sequence(x)]
    sequences = count_sequences(x, call.cu_seqlens)
    return [empty_sequence(x), empty_state(x, sequences, x.shape[1], call.weights, call.log_poles)]


def block_results(call: BlockCall) -> list[Tensor]:
    z, columns = call.z, call.z.shape[-1]
    y = z.new_empty((*z.shape[:-1], columns // 3))
    if not call.want_state:
        return [y]
    sequences = count_sequences(z, call.cu_seqlens)
    short_state = empty_state(z, sequences, columns, call.short_weight, None)
    return [y, short_state, empty_state(z, sequences, columns // 3, call.weights, call.log_poles)]


def fft_results(call: FftCall | ValuedFftCall) -> list[Tensor]:
    return [empty_sequence(call.u)]


def modal_filter_results(call: ModalFilterCall) -> list[Tensor]:
    return [call.residues.new_empty((call.residues.shape[0], call.length), dtype=working_dtype(call.residues))]


def is_block(call: Any) -> bool:
    return hasattr(call, "z")


def extents(call: Any) -> tuple[int, int]:
    """Return the channels and the length of a filter or a block."""
    x = call[0]
    if is_block(call):
        return x.shape[-1] // 3, x.shape[1] if x.dim() == 3 else 1
    return x.shape[1], x.shape[2] if x.dim() == 3 else 1


def aggregate(call: Any) -> list[Tensor]:
    x = call[0]
    return [empty_state(x, count_sequences(x, call.cu_seqlens), extents(call)[0], call.weights, call.log_poles)]


def checkpoints(call: Any) -> Tensor:
    """Room for a modal filter's states before its tiles. Some of it stays unwritten."""
    x, (channels, length) = call[0], extents(call)
    shape = (x.shape[0], length // CHECKPOINT_STEPS + 1, channels * call.weights.shape[1])
    return x.new_empty(shape, dtype=working_dtype(x))


def gradients(call: Any) -> dict[str, Tensor]:
    """Each is named after its input. Those of the streams have the first one's layout."""
    named = {call._fields[i]: call[i] for i in autograd.inputs(call)}
    return {
        f"d{name}": empty_sequence(call[0]) if name in ("x1", "x2", "v", "u", "gate") else x.new_empty(x.shape)
        for name, x in named.items()
    }
