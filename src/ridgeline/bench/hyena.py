"""The Hyena family's cases: Evo 2's three filters, alone and as whole blocks, then their neighbours."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.bench import baselines, cudnn_baselines, hyena_baselines
from ridgeline.bench.case import Case, Instance, for_reference
from ridgeline.nn import HyenaMixer
from ridgeline.ops.hyena import api, reference
from ridgeline.ops.hyena.calls import BlockCall, FftCall, FilterCall
from ridgeline.ops.hyena.kernels import fft
from ridgeline.ops.hyena.kernels.filters import route_of, route_of_convolution
from ridgeline.runtime.device import why_no_kernels

_MODES = 16
_REFERENCE_CHUNK = 2**24  # elements that the float64 reference takes at once
_LONG, _SHORT = 65536, 8192
# By taps (None for modes), then by length.
_TARGETS = {7: {_LONG: 1.2, _SHORT: 1.4}, 128: {_LONG: 1.5, _SHORT: 1.9}, None: {_LONG: 1.5, _SHORT: 1.9}}
_BLOCK_TARGETS = {_LONG: 1.25, _SHORT: 1.4}
_FULL_FFT_TARGET = 1.3  # times cuDNN's speed


@dataclass(frozen=True)
class Setting:
    taps: int | None  # None for the modal filter
    channels: int
    length: int
    channels_per_group: int = 16  # of a finite filter
    dtype: torch.dtype = torch.bfloat16
    channel_last: bool = False
    with_baselines: bool = False
    batch: int = 1
    modes: int = _MODES

    @property
    def groups(self) -> int:
        return self.channels if self.taps is None else self.channels // self.channels_per_group

    @property
    def label(self) -> str:
        return f"{self.modes} modes" if self.taps is None else f"{self.taps} taps"

    def mixer(self, device: torch.device) -> Any:
        size: dict[str, Any] = {"modes": self.modes} if self.taps is None else {"taps": self.taps}
        mixer = HyenaMixer(
            self.channels, **size, groups=self.groups, skip=self.taps != 7, device=device, dtype=self.dtype
        )
        return mixer.requires_grad_(False)

    def activation(self, device: torch.device) -> Tensor:
        if self.channel_last:
            return torch.randn(self.batch, self.length, self.channels, device=device, dtype=self.dtype).mT
        return torch.randn(self.batch, self.channels, self.length, device=device, dtype=self.dtype)

    def fft_inputs(self, device: torch.device) -> list[Tensor]:
        u, gate, taps = self.activation(device), self.activation(device), self.taps or self.length
        h = torch.randn(self.groups, taps, device=device) / taps**0.5
        return [u, h, torch.randn(self.channels, device=device), gate]

    def baselines(self, prepare: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        return {"vtx": partial(prepare, *arguments)} if self.with_baselines and baselines.vortex() else {}

    def in_chunks(
        self, function: Callable[..., Tensor], *tensors: tuple[Tensor | None, int], out_axis: int = 1
    ) -> Tensor:
        """Run a reference on a few whole groups at a time. Each tensor comes with its axis of channels or groups."""
        step = max(_REFERENCE_CHUNK * self.groups // (self.channels * self.length), 1)

        def parts(tensor: Tensor | None, axis: int, first: int) -> Tensor | None:
            if tensor is None:
                return None
            width = tensor.shape[axis] // self.groups
            part = tensor.narrow(axis, first * width, min(step, self.groups - first) * width)
            return for_reference(part)

        chunks = [function(*(parts(*pair, first) for pair in tensors)) for first in range(0, self.groups, step)]
        return torch.cat(chunks, out_axis)

    def case(self, name: str, build: Callable[..., Instance], moved: int, target: float | None = None) -> Case:
        shape = {"batch": 1, "channels": self.channels, "groups": self.groups, "length": self.length}
        name = f"{name}, channel-last" if self.channel_last else name
        return Case(name, self.dtype, shape, moved, partial(build, self), target)

    @property
    def activation_bytes(self) -> int:
        return self.batch * self.channels * self.length * self.dtype.itemsize


def _route(call: FilterCall | BlockCall) -> str:
    route = None if why_no_kernels(call[0].device) else route_of(call)
    return route.name if route else "portable"


def weights_of(mixer: Any) -> list[Tensor]:
    return [mixer.residues, mixer.log_poles] if mixer.taps is None else [mixer.taps]


def _filter(setting: Setting, device: torch.device) -> Instance:
    mixer, streams = setting.mixer(device), [setting.activation(device) for _ in range(3)]
    weights = weights_of(mixer)
    function: Any = api.hyena_modal if setting.taps is None else api.hyena_fir
    definition: Any = reference.hyena_modal if setting.taps is None else reference.hyena_fir
    tensors = [*((x, 1) for x in streams), *((w, 0) for w in weights), (mixer.skip, 0)]
    return Instance(
        partial(function, *streams, *weights, mixer.skip),
        lambda dtype: setting.in_chunks(lambda *parts: definition(*parts, dtype=dtype)[0], *tensors),
        _route(FilterCall(streams[0], streams[1], streams[2], weights[0], mixer.log_poles)),
        setting.baselines(hyena_baselines.inner_filter, mixer, *streams),
    )


def _block(setting: Setting, device: torch.device) -> Instance:
    mixer = setting.mixer(device)
    z = torch.randn(1, setting.length, 3 * setting.channels, device=device, dtype=setting.dtype)
    weights = (mixer.short_weight, None, weights_of(mixer)[0], mixer.log_poles, mixer.skip)
    tensors = [(z, 2), *((w, 0) for w in weights)]

    def exact(dtype: torch.dtype) -> Tensor:
        return setting.in_chunks(partial(reference.block, dtype=dtype), *tensors, out_axis=2)

    route = _route(BlockCall(z, *weights, setting.channels, True))
    if setting.length == 1:
        return Instance(partial(mixer.step, z[:, 0], mixer.zero_state(1)), lambda dtype: exact(dtype)[:, 0], route)
    others = setting.baselines(hyena_baselines.block, mixer, z)
    if setting.with_baselines and setting.taps == 7:
        others |= cudnn_baselines.offered(z, cudnn_baselines.block, mixer, z)
    return Instance(partial(mixer, z), exact, route, others)


def _fft_route(call: FftCall) -> str:
    return "portable" if why_no_kernels(call.u.device) else (route_of_convolution(call) or fft.route_of(call)).name


def _fft(setting: Setting, device: torch.device) -> Instance:
    u, h, skip, gate = setting.fft_inputs(device)
    return Instance(
        partial(api.fft_conv, u, h, skip, gate=gate),
        lambda dtype: setting.in_chunks(partial(reference.fft_conv, dtype=dtype), (u, 1), (h, 0), (skip, 0), (gate, 1)),
        _fft_route(FftCall(u, h, skip, gate)),
        setting.baselines(hyena_baselines.fft_conv, u, h, skip, gate),
    )


def _ungated_fft(setting: Setting, device: torch.device) -> Instance:
    u, h, *_ = setting.fft_inputs(device)
    return Instance(
        partial(api.fft_conv, u, h),
        lambda dtype: setting.in_chunks(partial(reference.fft_conv, dtype=dtype), (u, 1), (h, 0)),
        _fft_route(FftCall(u, h)),
        cudnn_baselines.offered(u, cudnn_baselines.fft_conv, u, h),
    )


def _modal_filter(setting: Setting, device: torch.device) -> Instance:
    mixer, definition = setting.mixer(device), partial(reference.modal_filter, length=setting.length)
    return Instance(
        partial(api.modal_filter, mixer.residues, mixer.log_poles, setting.length),
        lambda dtype: setting.in_chunks(definition, *((w, 0) for w in weights_of(mixer)), out_axis=0).to(dtype),
        "portable" if why_no_kernels(device) else "powers",
        setting.baselines(hyena_baselines.modal_filter, mixer, setting.length),
    )


def filter_case(setting: Setting, target: float | None = None) -> Case:
    return setting.case(setting.label, _filter, 4 * setting.activation_bytes, target)


def block_case(setting: Setting, target: float | None = None) -> Case:
    return setting.case(f"block, {setting.label}", _block, 4 * setting.activation_bytes, target)


def step_case(setting: Setting) -> Case:
    size = 4 * _MODES if setting.taps is None else 2 * (setting.taps - 1)
    return setting.case(f"step, {setting.label}", _block, 4 * setting.activation_bytes + 2 * setting.channels * size)


def fft_case(setting: Setting, gated: bool = True) -> Case:
    name = "fft_conv, full length" if setting.taps is None else f"fft_conv, {setting.label}"
    moved = 2 * setting.activation_bytes + 4 * setting.groups * (setting.taps or setting.length)
    if gated:
        return setting.case(name, _fft, moved + setting.activation_bytes)
    target = _FULL_FFT_TARGET if setting.taps is None else None
    return replace(setting.case(f"{name}, no gate", _ungated_fft, moved), baseline_target=target)


def modal_filter_case(setting: Setting) -> Case:
    setting = replace(setting, dtype=torch.float32)
    return setting.case("modal_filter", _modal_filter, setting.activation_bytes)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    channels, lengths = (4096, [_SHORT, _LONG]) if on_gpu else (256, [4096, 16384])
    for length in lengths[:1] if quick else lengths:
        settings = [Setting(taps, channels, length, with_baselines=True) for taps in _TARGETS]
        yield from (filter_case(s, _TARGETS[s.taps][length] if on_gpu else None) for s in settings)
        yield from (block_case(s, _BLOCK_TARGETS[length] if on_gpu else None) for s in settings)
        yield from map(fft_case, settings[1:])
        yield modal_filter_case(settings[2])
    yield from (step_case(Setting(taps, channels, 1)) for taps in _TARGETS)
    if quick:
        return

    settings = [Setting(taps, channels, lengths[-1]) for taps in _TARGETS]
    neighbours: list[dict[str, Any]] = [
        {"length": lengths[0] - 1},
        {"length": lengths[-1] - 1},
        {"channels": channels * 15 // 32, "channels_per_group": 15},  # on a GPU, Evo 2 1B
        {"dtype": torch.float16},
        {"dtype": torch.float32},
    ]
    for changes in neighbours:
        yield from (make(replace(s, **changes)) for make in (filter_case, block_case) for s in settings)
    yield from (filter_case(replace(s, channel_last=True)) for s in settings)
    yield fft_case(replace(settings[1], channel_last=True))
    for taps, length in ((7, _LONG), (128, _LONG), (None, _SHORT)) if on_gpu else ():
        yield fft_case(Setting(taps, channels, length), gated=False)
