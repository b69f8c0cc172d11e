"""What the launchers of the filters share: a call's features and shape, and the fields of params.cuh."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ridgeline.ops.hyena.backward_routes import has_room_for_shifts
from ridgeline.ops.hyena.calls import extents, is_block
from ridgeline.ops.hyena.routes import Features, Shape
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import ELEMENT_NAMES, VECTOR_BYTES, Field, Planner, ceil_div, integers
from ridgeline.runtime.layouts import count_sequences, is_channel_last

# The arrays of params.cuh, by the names of a call's fields and results.
_ARRAYS = (
    *("x2", "x1", "v", "y", "weights", "log_poles", "skip", "bias", "state", "new_state", "mask", "cu_seqlens"),
    *("short_weight", "short_bias", "short_state", "new_short_state", "carries", "checkpoints"),
)


def takes_channel_last(call: Any) -> bool:
    return is_block(call) or is_channel_last(call.x1)


def features_of(call: Any) -> Features:
    features, (channels, length) = _options_of(call), extents(call)
    if not takes_channel_last(call) or length == 1:
        return features
    steps, gpu = (call[0].stride(1 if is_block(call) else 2), channels), devices.gpu(call[0].device)
    is_shifted = any(count * call[0].element_size() % VECTOR_BYTES for count in steps)
    return features._replace(shifted=is_shifted and has_room_for_shifts(gpu, features, call.weights.shape[1]))


def _options_of(call: Any) -> Features:
    common = Features(ELEMENT_NAMES[call[0].dtype], call.log_poles is not None, masked=call.mask is not None)
    if not is_block(call):
        return common._replace(gated=call.x2 is not None, valued=call.v is not None)
    return common._replace(
        short_taps=call.short_weight.shape[1],
        short_bias=call.short_bias is not None,
        triples=call.interleaved and 3 * call.head_size == call.z.shape[-1],
        flipped=call.flipped,
        masks_input=common.masked and call.masks_input,
    )


def operation_name(features: Features) -> str:
    return f"hyena_{'block_' if features.short_taps else ''}{'modal' if features.modal else 'fir'}"


def stream_parameters(features: Features) -> dict[str, int | str]:
    """Return what streams.cuh and the short filter are compiled for."""
    names = ("short_taps", "short_bias", "triples", "flipped", "masks_input", "shifted")
    return {name.upper(): getattr(features, name) for name in names}


def shape_of(call: Any) -> Shape:
    sequences, (channels, length) = count_sequences(call[0], call.cu_seqlens), extents(call)
    return Shape(sequences, channels, ceil_div(len(call[0]) * length, sequences), call.weights.shape[1])


def array(planner: Planner, call: Any, name: str) -> Field:
    """Return an operand's `Array`, with sequences as (batch, channel, time) and taps with lag 0 first."""
    if is_block(call):
        name = {"x2": "z", "x1": "z", "v": "z", "dx2": "dz", "dx1": "dz", "dv": "dz"}.get(name, name)
    view = _time_last if is_block(call) and name in ("z", "y", "dz", "dy") else None
    return planner.array(name, view, reverse=name == "weights" and call.reverse)


def _time_last(sequence: Tensor) -> Tensor:
    return sequence.movedim(-1, 1)


def params(
    planner: Planner, call: Any, aliases: Mapping[str, str], segments: int, aggregates_only: bool
) -> list[Field]:
    """Return `Params`. An array is the operand of its own name, or of the one in `aliases`."""
    (channels, length), (groups, size) = extents(call), call.weights.shape
    layout = (0, channels, False, False)
    if is_block(call):
        layout = (call.short_weight.shape[1], call.head_size, call.interleaved, call.flipped)
    sizes = (count_sequences(call[0], call.cu_seqlens), channels, length, channels // groups, size)
    arrays = [array(planner, call, aliases.get(name, name)) for name in _ARRAYS]
    return [*arrays, integers(*sizes, *layout, segments, aggregates_only)]
