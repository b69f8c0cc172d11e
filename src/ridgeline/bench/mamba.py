"""The Mamba family's cases: the scan and the convolution in both directions, then their neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.bench import baselines, cudnn_baselines, mamba_baselines
from ridgeline.bench.case import Case, Instance, for_reference
from ridgeline.ops.mamba import api, operations, reference
from ridgeline.ops.mamba.calls import ConvBackwardCall, ConvCall, ScanBackwardCall, ScanCall, TrainingScanCall
from ridgeline.ops.mamba.kernels import conv, scan
from ridgeline.runtime.device import why_no_kernels
from ridgeline.runtime.dispatch import unchecked

_TAPS = 4
_REFERENCE_CHUNK = 2**24  # states that the float64 reference takes at once
_CONV_TARGETS = {"forward": 1.15, "backward": 1.5}


@dataclass(frozen=True)
class Setting:
    batch: int
    channels: int
    length: int
    states: int = 16
    dtype: torch.dtype = torch.bfloat16
    channel_last: bool = False
    taps: int = _TAPS

    def sequence(self, device: torch.device, rows: int | None = None) -> Tensor:
        rows = rows or self.channels
        if self.channel_last:
            return torch.randn(self.batch, self.length, rows, device=device, dtype=self.dtype).mT
        return torch.randn(self.batch, rows, self.length, device=device, dtype=self.dtype)

    def scan_inputs(self, device: torch.device) -> list[Tensor]:
        """A and the steps are spread as a new Mamba's are."""
        u, delta, z = (self.sequence(device) for _ in range(3))
        B, C = (self.sequence(device, self.states) for _ in range(2))
        A = -torch.empty(self.channels, self.states, device=device).uniform_(1, self.states)
        bias = torch.empty(self.channels, device=device).uniform_(math.log(1e-3), math.log(0.1))
        return [u, delta, A, B, C, torch.randn_like(bias), z, bias]

    def conv_inputs(self, device: torch.device) -> list[Tensor]:
        weight = torch.randn(self.channels, self.taps, device=device, dtype=self.dtype) / self.taps**0.5
        return [self.sequence(device), weight, torch.randn(self.channels, device=device, dtype=self.dtype)]

    def case(self, name: str, build: Callable[..., Instance], activations: int, **facts: Any) -> Case:
        shape = {"batch": self.batch, "channels": self.channels, "length": self.length, "states": self.states}
        moved = activations * self.batch * self.channels * self.length * self.dtype.itemsize
        name = f"{name}, channel-last" if self.channel_last else name
        return Case(name, self.dtype, shape, moved, partial(build, self), **facts)


SCAN_AXES = (1, 1, 0, None, None, 0, 1, 0)  # of the channels, in each input
CONV_AXES = (1, 0, 0)


def _in_chunks(
    definition: Callable[..., Any],
    inputs: Sequence[Tensor],
    axes: Sequence[int | None],
    dy: Tensor | None,
    states: int,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Run a reference on a few channels at a time. Return its output, or with `dy` its inputs' gradients."""
    batch, channels, length = inputs[0].shape
    step, chunks = max(_REFERENCE_CHUNK // (batch * length * states), 1), []
    wide = torch.promote_types(dtype, torch.float32)

    def part(x: Tensor, axis: int | None, first: int) -> Tensor:
        x = x.detach() if axis is None else x.detach().narrow(axis, first, min(step, channels - first))
        return for_reference(x).to(wide)

    for first in range(0, channels, step):
        with torch.set_grad_enabled(dy is not None):
            parts = [part(x, axis, first).requires_grad_() for x, axis in zip(inputs, axes, strict=True)]
            y = definition(*parts, dtype=dtype)[0]
            chunks.append([y] if dy is None else torch.autograd.grad(y, parts, part(dy, 1, first).to(y.dtype)))
    if dy is None:
        return [torch.cat([y for (y,) in chunks], 1)]
    columns = zip(zip(*chunks, strict=True), axes, inputs, strict=True)
    totals = [(torch.stack(found).sum(0) if axis is None else torch.cat(found, axis), x) for found, axis, x in columns]
    return [total if dtype == torch.float64 else total.to(x.dtype) for total, x in totals]


def _route(kernels: Any, *calls: ScanCall | ConvCall) -> str:
    if why_no_kernels(calls[0][0].device):
        return "portable"
    return "/".join(dict.fromkeys(getattr(kernels.route_of(call), "name", "wide") for call in calls))


def _scan(passes: str, setting: Setting, device: torch.device) -> Instance:
    inputs: list[Any] = setting.scan_inputs(device)
    dy = None if passes == "forward" else setting.sequence(device)
    forward = ScanCall(*inputs)._replace(softplus=True)
    backward, function = ScanBackwardCall(*forward, dy), partial(api.selective_scan, delta_softplus=True)
    if passes == "forward":
        run, route = partial(function, *inputs), _route(scan, forward)
    elif passes == "backward":
        backward = backward._replace(checkpoints=operations.TRAINING_SCAN(TrainingScanCall(*forward), unchecked)[-1])
        run, route = partial(operations.SCAN_BACKWARD, backward, unchecked), _route(scan, backward)
    else:
        run, route = partial(baselines.both_passes, function, inputs, dy), _route(scan, forward, backward)
    definition = partial(reference.selective_scan, delta_softplus=True)
    exact = partial(_in_chunks, definition, inputs, SCAN_AXES, dy, setting.states)
    return Instance(run, exact, route, mamba_baselines.scan(passes, inputs, dy))


def _conv(passes: str, setting: Setting, device: torch.device) -> Instance:
    x, weight, bias = inputs = setting.conv_inputs(device)
    forward, dy = ConvCall(x, weight, bias, True), None if passes == "forward" else setting.sequence(device)
    call = forward if dy is None else ConvBackwardCall(*forward, dy)
    run = partial(api.causal_conv1d, x, weight, bias, "silu")
    return Instance(
        run if passes == "forward" else partial(operations.CONV_BACKWARD, call, unchecked),
        partial(_in_chunks, partial(reference.causal_conv1d, activation="silu"), inputs, CONV_AXES, dy, 1),
        _route(conv, call),
        mamba_baselines.conv(inputs, dy) | cudnn_baselines.offered(x, cudnn_baselines.conv, *inputs, True, dy),
    )


def _scan_step(setting: Setting, device: torch.device) -> Instance:
    inputs, state = setting.scan_inputs(device), torch.zeros(setting.batch, setting.channels, setting.states).to(device)
    token: list[Any] = [x[..., 0] if x.dim() == 3 else x for x in inputs] + [True]
    definition = partial(reference.selective_scan, delta_softplus=True)
    return Instance(
        partial(api.selective_scan_step, *token, state=state),
        lambda dtype: _in_chunks(definition, inputs, SCAN_AXES, None, 1, dtype)[0][..., 0],
        "portable" if why_no_kernels(device) else "step",
    )


def _conv_step(setting: Setting, device: torch.device) -> Instance:
    x, weight, bias = inputs = setting.conv_inputs(device)
    state = x.new_zeros(setting.batch, setting.channels, _TAPS - 1)
    definition = partial(reference.causal_conv1d, activation="silu")
    return Instance(
        partial(api.causal_conv1d_step, x[..., 0], weight, bias, "silu", state=state),
        lambda dtype: _in_chunks(definition, inputs, CONV_AXES, None, 1, dtype)[0][..., 0],
        "portable" if why_no_kernels(device) else "step",
    )


def scan_case(setting: Setting, passes: str) -> Case:
    activations, sweeps = {"forward": (4, 1), "backward": (7, 1), "both passes": (11, 2)}[passes]
    exponentials = sweeps * setting.batch * setting.channels * setting.length * setting.states
    return setting.case(f"scan {passes}", partial(_scan, passes), activations, exponentials=exponentials)


def conv_case(setting: Setting, passes: str, has_target: bool = False) -> Case:
    target = _CONV_TARGETS[passes] if has_target else None
    return setting.case(f"conv {passes}", partial(_conv, passes), 2 if passes == "forward" else 3, target=target)


def step_cases(setting: Setting) -> Iterator[Case]:
    yield setting.case("scan step", _scan_step, 4 + 2 * 4 * setting.states // setting.dtype.itemsize)
    yield setting.case("conv step", _conv_step, 2 * _TAPS)


_MAIN = [
    Setting(8, 768, 33),
    Setting(8, 768, 256),
    Setting(4, 768, 1024),
    Setting(8, 768, 4096),
    Setting(8, 768, 4096, dtype=torch.float32),
    Setting(8, 4096, 2048),
    Setting(1, 1536, 65536),
    Setting(8, 1536, 2048, states=64),
]
_NEIGHBOURS = [
    Setting(8, 768, 4096, channel_last=True),
    Setting(1, 1536, 65536, channel_last=True),
    Setting(8, 768, 4095),
    Setting(8, 768, 4096, dtype=torch.float16),
    Setting(8, 768, 4096, states=8),
    Setting(1, 256, 65536),
]
_OFF_GPU = [Setting(1, 768, 256, dtype=torch.float32), Setting(2, 768, 512, dtype=torch.float32)]
_LEAST_CONV_ELEMENTS = 2**24  # below this, the launch takes longer than the roofline allows for


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if device.type != "cuda":
        for setting in _OFF_GPU[:1] if quick else _OFF_GPU:
            yield from (scan_case(setting, passes) for passes in ("forward", "both passes"))
            yield from (conv_case(setting, passes) for passes in _CONV_TARGETS)
        yield from step_cases(Setting(1, 768, 1, dtype=torch.float32))
        return

    for setting in [_MAIN[1], _MAIN[3]] if quick else _MAIN:
        yield from (scan_case(setting, passes) for passes in ("forward", "backward", "both passes"))
        is_large = setting.batch * setting.channels * setting.length >= _LEAST_CONV_ELEMENTS
        for each in (setting, replace(setting, channel_last=True)):
            yield from (conv_case(each, passes, is_large) for passes in _CONV_TARGETS)
    for batch in (1, 64):
        yield from step_cases(Setting(batch, 4096, 1))
    for setting in [] if quick else _NEIGHBOURS:
        for passes in _CONV_TARGETS:
            case = scan_case(setting, passes)
            yield replace(case, name=case.name if setting.channel_last else f"{case.name}, neighbour")
    yield from [] if quick else (conv_case(_NEIGHBOURS[2], passes) for passes in _CONV_TARGETS)
