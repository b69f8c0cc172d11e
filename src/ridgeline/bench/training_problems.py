"""Each operation that the training cases time, on random inputs, with its definition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline import distributed
from ridgeline.bench import cudnn_baselines, hyena, hyena_baselines, mamba
from ridgeline.bench.case import Baselines
from ridgeline.distributed.api import block as sharded_block
from ridgeline.ops.hyena import api, calls, checks, operations, reference
from ridgeline.ops.hyena.calls import BlockCall, FilterCall
from ridgeline.ops.hyena.kernels import backward
from ridgeline.ops.mamba import api as mamba_ops
from ridgeline.ops.mamba import reference as mamba_reference
from ridgeline.runtime.device import why_no_kernels
from ridgeline.runtime.dispatch import unchecked

_CHECKED_CHANNELS = 128  # a few slow modes dominate the poles' gradient, so with fewer its largest error is luck
_FORGETTING = 20  # a state decays by at least e to this power over the length
# The activations that each pass must read or write.
_MOVED = {"filter": (4, 7), "block": (4, 7), "fft_conv": (3, 5), "modal_filter": (1, 1), "conv": (2, 3), "scan": (4, 7)}


@dataclass(frozen=True)
class Setting:
    kind: str  # a key of _MOVED
    taps: int | None  # None for modes, or for a filter as long as the sequence
    channels: int
    length: int
    dtype: torch.dtype = torch.bfloat16
    batch: int = 1
    channels_per_group: int = 16  # of a finite filter
    size: int | None = None  # modes, states or the convolution's taps, if not as in the published models
    channel_last: bool | None = None  # by default as in each mixer

    @property
    def filters(self) -> hyena.Setting:
        usual = hyena.Setting(
            self.taps, self.channels, self.length, self.channels_per_group, self.dtype, bool(self.channel_last)
        )
        return replace(usual, batch=self.batch, modes=self.size or usual.modes)

    @property
    def checked_groups(self) -> int:
        return _CHECKED_CHANNELS if self.taps is None else 2

    @property
    def label(self) -> str:
        if self.kind == "fft_conv":
            return "fft_conv, full length" if self.taps is None else f"fft_conv, {self.taps} taps"
        return {"filter": self.filters.label, "block": f"block, {self.filters.label}"}.get(self.kind, self.kind)

    @property
    def shape(self) -> dict[str, int]:
        return {"batch": self.batch, "channels": self.channels, "length": self.length}

    @property
    def moved_bytes(self) -> list[int]:
        long_filter = 4 * self.channels * self.length if self.kind == "fft_conv" and self.taps is None else 0
        return [
            count * self.filters.activation_bytes + (i + 1) * long_filter for i, count in enumerate(_MOVED[self.kind])
        ]


@dataclass(frozen=True)
class Problem:
    inputs: list[Tensor]
    axes: Sequence[int | None]  # of each input's channels or groups
    groups: int
    dy: Tensor
    output_axis: int  # of the channels
    function: Callable[..., Tensor]
    definition: Callable[..., Tensor]
    route: str  # of the backward pass
    backward: Any = None  # returns that pass's operation, and its call
    on_shard: Any = None
    vortex: Any = None  # prepares both passes on vortex's PyTorch path
    cudnn: Baselines = field(default_factory=dict)  # likewise
    checked_groups: int = _CHECKED_CHANNELS  # at each end

    @property
    def own_gradients(self) -> list[int]:
        """Return the inputs whose gradients need no other channels."""
        return [i for i, axis in enumerate(self.axes) if axis is not None]


def _route(call: Any, otherwise: str = "composed") -> str:
    if why_no_kernels(call[0].device):
        return "portable"
    route = backward.route_of(call) if hasattr(call, "weights") else None
    return route.name if route else otherwise


def _output(definition: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *inputs, dtype: definition(*inputs, dtype=dtype)[0]


def _filter(setting: Setting, device: torch.device) -> Problem:
    mixer, (x1, x2, v, dy) = setting.filters.mixer(device), (setting.filters.activation(device) for _ in range(4))
    weights, name = hyena.weights_of(mixer), "hyena_modal" if setting.taps is None else "hyena_fir"
    inputs = [x1, x2, v, *weights, *([] if mixer.skip is None else [mixer.skip])]
    call = calls.FilterBackwardCall(*FilterCall(x1, x2, v, weights[0], mixer.log_poles, mixer.skip), dy)
    return Problem(
        *(inputs, [x.dim() // 3 for x in inputs], mixer.groups, dy, 1),
        *(getattr(api, name), _output(getattr(reference, name)), _route(call)),
        backward=lambda: (operations.FILTER.backward, call),
        on_shard=getattr(distributed, name),
        vortex=partial(hyena_baselines.training, mixer, dy, x1, x2, v),
        checked_groups=setting.checked_groups,
    )


def _block(setting: Setting, device: torch.device) -> Problem:
    mixer = setting.filters.mixer(device)
    if mixer.log_poles is not None:  # mirrored ranks differ from real ones in what reaches over a whole shard
        mixer.log_poles.clamp_(max=-_FORGETTING / setting.length)
    z, dy = (
        torch.randn(setting.batch, setting.length, n * setting.channels, device=device, dtype=setting.dtype)
        for n in (3, 1)
    )
    fields = [z, mixer.short_weight, None, hyena.weights_of(mixer)[0], mixer.log_poles, mixer.skip]
    inputs = [x for x in fields if x is not None]

    def filled(*given: Tensor) -> list[Any]:
        values = iter(given)
        return [None if each is None else next(values) for each in fields]

    def call(*given: Tensor, **options: Any) -> BlockCall:
        return BlockCall._make([*filled(*given), setting.channels, True, *BlockCall._field_defaults.values()])._replace(
            **options
        )

    def gradients() -> tuple[Any, Any]:
        training_call = calls.TrainingBlockCall(*call(*inputs))
        kept = operations.TRAINING_BLOCK(training_call, unchecked)[-1] if setting.taps is None else None
        return operations.BLOCK.backward, calls.BlockBackwardCall(*training_call, dy, checkpoints=kept)

    return Problem(
        *(inputs, [2, *[0] * (len(inputs) - 1)], mixer.groups, dy, 2),
        lambda *given, **options: operations.BLOCK(call(*given, **options), checks.block_sequence)[0],
        lambda *given, dtype: partial(reference.block, dtype=dtype)(*filled(*given)),
        _route(calls.BlockBackwardCall(*call(*inputs), dy)),
        backward=gradients,
        on_shard=lambda *given, group: sharded_block(call(*given), group)[0],
        vortex=partial(hyena_baselines.training, mixer, dy, z),
        cudnn=cudnn_baselines.offered(z, cudnn_baselines.block, mixer, z, dy),
        checked_groups=setting.checked_groups,
    )


def _fft_conv(setting: Setting, device: torch.device) -> Problem:
    u, h, skip, gate = inputs = setting.filters.fft_inputs(device)
    call = calls.FftBackwardCall(*inputs, setting.filters.activation(device))
    route = _route(FilterCall(u, gate, None, h, skip=skip), "fft")
    return Problem(
        *(inputs, [1, 0, 0, 1], len(h), call.dy, 1),
        *(lambda u, h, skip, gate: api.fft_conv(u, h, skip, gate=gate), reference.fft_conv, route),
        backward=lambda: (operations.FFT_CONV.backward, call),
        checked_groups=setting.checked_groups,
    )


def _modal_filter(setting: Setting, device: torch.device) -> Problem:
    inputs = hyena.weights_of(hyena.Setting(None, setting.channels, setting.length).mixer(device))
    call = calls.ModalFilterBackwardCall(*inputs, setting.length, None, setting.filters.activation(device)[0])
    return Problem(
        *(inputs, [0, 0], setting.channels, call.dy, 0, api.modal_filter),
        lambda *weights, dtype: partial(reference.modal_filter, length=setting.length)(*weights).to(dtype),
        _route(call, "powers"),
        backward=lambda: (operations.MODAL_FILTER.backward, call),
    )


def _mamba(setting: Setting, device: torch.device) -> Problem:
    is_scan, sizes = setting.kind == "scan", (setting.batch, setting.channels, setting.length)
    shape = mamba.Setting(*sizes, dtype=setting.dtype, channel_last=setting.channel_last is not False)
    shape = replace(shape, states=setting.size or shape.states, taps=setting.size or shape.taps)
    inputs, axes = (
        (shape.scan_inputs(device), mamba.SCAN_AXES) if is_scan else (shape.conv_inputs(device), mamba.CONV_AXES)
    )
    name, options = (
        ("selective_scan", {"delta_softplus": True}) if is_scan else ("causal_conv1d", {"activation": "silu"})
    )
    function, definition, on_shard = (
        partial(getattr(m, name), **options) for m in (mamba_ops, mamba_reference, distributed)
    )
    route = "portable" if why_no_kernels(device) else setting.kind
    return Problem(
        inputs,
        axes,
        setting.channels,
        shape.sequence(device),
        1,
        function,
        _output(definition),
        route,
        on_shard=on_shard,
        checked_groups=4 if is_scan else _CHECKED_CHANNELS,
    )


def build(setting: Setting, device: torch.device) -> Problem:
    builders = {"filter": _filter, "block": _block, "fft_conv": _fft_conv, "modal_filter": _modal_filter}
    return builders.get(setting.kind, _mamba)(setting, device)
