"""A mixer's convolution, small projections and scan as two launches, for a decoding step of few rows."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ridgeline.ops.mamba import kernels, portable
from ridgeline.ops.mamba.calls import ConvCall, ScanCall
from ridgeline.ops.mamba.routes import QUAD
from ridgeline.runtime import device as devices
from ridgeline.runtime.dispatch import Operation, as_list, unchecked
from ridgeline.runtime.launch import ELEMENT_NAMES, VECTOR_BYTES, Kernel, Planner, ceil_div, kernel_name
from ridgeline.runtime.layouts import working_dtype
from ridgeline.runtime.plans import Implementation

# As in mixer_step.cu.
_THREADS, _TAPS, _STATES, _CTA_ROWS = 128, 4, 16, 64
_RANK_MULTIPLE, _CHANNEL_MULTIPLE = 16, QUAD * _THREADS
_MOST_RANK, _MOST_CHANNELS = 160, 5120  # those of Mamba 2.8B; the registers hold no more
_MOST_ROWS = 4  # each reads the weights again
STATES = ("conv_state", "state")


class MixerStepCall(NamedTuple):
    x: Tensor  # (batch, channels)
    z: Tensor
    conv_weight: Tensor  # (channels, K)
    conv_bias: Tensor | None
    x_weight: Tensor  # (rank + 2 N, channels)
    dt_weight: Tensor  # (channels, rank)
    dt_bias: Tensor
    A: Tensor  # (channels, N)
    D: Tensor
    conv_state: Tensor  # (batch, channels, K), one step more than it needs, as transformers keeps it
    state: Tensor  # (batch, channels, N)


def _results(call: MixerStepCall) -> dict[str, Tensor]:
    named = {"y": call.x, "new_conv_state": call.conv_state, "new_state": call.state}
    return {name: like.new_empty(like.shape) for name, like in named.items()}


def _portable(call: MixerStepCall) -> list[Tensor]:
    x, z, x_weight, dt_weight = (each.to(working_dtype(call.x)) for each in (*call[:2], call.x_weight, call.dt_weight))
    u, conv_state = portable.conv_step(ConvCall(x, call.conv_weight, call.conv_bias, True, call.conv_state))
    low_rank, B, C = linear(u, x_weight).split([dt_weight.shape[1], *[call.A.shape[1]] * 2], 1)
    scan = ScanCall(u, linear(low_rank, dt_weight), call.A, B, C, call.D, z, call.dt_bias, True, call.state)
    y, state = portable.scan_step(scan)
    return [y.to(call.x.dtype), conv_state, state]


def _why_no_kernel(call: MixerStepCall) -> str | None:
    (rows, channels), rank, matrices = call.x.shape, call.dt_weight.shape[-1], (call.x_weight, call.dt_weight)
    shapes = [each.shape for each in (*matrices, call.conv_weight, call.A, call.conv_state, call.state)]
    expected = [(rank + 2 * _STATES, channels), (channels, rank), (channels, _TAPS), (channels, _STATES)]
    if shapes != [*expected, (rows, channels, _TAPS), (rows, channels, _STATES)]:
        return f"the kernels take {_TAPS} taps and {_STATES} states"
    sizes = (rows, 1, _MOST_ROWS), (rank, _RANK_MULTIPLE, _MOST_RANK), (channels, _CHANNEL_MULTIPLE, _MOST_CHANNELS)
    if any(size % multiple or not 0 < size <= most for size, multiple, most in sizes):
        return f"the kernels do not take {rows} rows of {channels} channels with a rank of {rank}"
    dtypes = {each.dtype for each in (call.x, call.z, call.conv_state, *matrices)}
    if dtypes != {call.x.dtype} or call.x.element_size() != 2 or call.state.dtype != torch.float32:
        return "the kernels take one 16-bit dtype beside a float32 state"
    if not all(each.is_contiguous() and each.data_ptr() % VECTOR_BYTES == 0 for each in matrices):
        return "the kernels take contiguous, aligned projections"
    return None


@cache
def kernel_for(element: str, scans: bool, rank: int, tiles: int) -> Kernel:
    source = Path(kernels.__file__).with_name("mixer_step.cu")
    name = kernel_name("mamba_mixer_step", "scan" if scans else "project", element)
    shared_bytes = max((rank + 2 * _STATES) * torch.float32.itemsize, 2 * _THREADS)
    return Kernel(
        source, _THREADS, shared_bytes, name=name, ELEMENT=element, SCANS=scans, RANK=rank, TILES=tiles, PDL=1
    )


def _plan(call: MixerStepCall, updates: tuple[str, ...]) -> Implementation:
    (rows, channels), (projected, _), results = call.x.shape, call.x_weight.shape, _results(call)
    tiles, new = channels // _THREADS, "" if updates else "new_"
    partials = call.state.new_empty(rows, projected, tiles)
    planner = Planner(call, {"y": results["y"]} if updates else results, {"partials": partials})
    names = ["x", "z", "y", "conv_weight", "conv_bias", "x_weight", "dt_weight", "dt_bias", "A", "D"]
    names += ["conv_state", f"{new}conv_state", "state", f"{new}state", "partials"]
    for scans, ctas_a_tile in ((False, ceil_div(projected, _CTA_ROWS)), (True, QUAD)):
        kernel = kernel_for(ELEMENT_NAMES[call.x.dtype], scans, call.dt_weight.shape[1], tiles)
        planner.launch(kernel, rows * tiles * ctas_a_tile, *map(planner.array, names))
    return planner.plan()


MIXER_STEP = Operation(
    "mamba_mixer_step",
    MixerStepCall,
    plan=_plan,
    portable=_portable,
    allocate=as_list(_results),
    why_no_kernel=_why_no_kernel,
)


def has_kernels(call: MixerStepCall) -> bool:
    """Ask before each `mixer_step`, since the answer depends on the projections' addresses."""
    return devices.why_no_kernels(call.x.device) is None and _why_no_kernel(call) is None


def mixer_step(call: MixerStepCall) -> Tensor:
    """Update both states in place. It reads the weights early, so the kernel before must not have written them."""
    return MIXER_STEP(call, unchecked, STATES)[0]
