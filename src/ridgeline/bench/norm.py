"""RMSNorm and the rotary embedding, at Evo 2's widths."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.bench.case import Case, Instance, for_reference
from ridgeline.ops.attention import reference as rotary_reference
from ridgeline.ops.attention.api import rotary
from ridgeline.ops.norm import reference
from ridgeline.ops.norm.api import rms_norm
from ridgeline.ops.norm.calls import NormBackwardCall
from ridgeline.ops.norm.operations import NORM_BACKWARD
from ridgeline.runtime.device import why_no_kernels
from ridgeline.runtime.dispatch import unchecked

_DTYPE = torch.bfloat16
_EPS = 1e-6
_HEAD = 128


class Setting(NamedTuple):
    tokens: int
    width: int

    def inputs(self, count: int, device: torch.device) -> list[Tensor]:
        """Return a weight, and so many activations."""
        shapes: list[tuple[int, ...]] = [(self.width,), *[(self.tokens, self.width)] * count]
        return [torch.randn(shape, device=device, dtype=_DTYPE) for shape in shapes]


def _route(device: torch.device) -> str:
    return "portable" if why_no_kernels(device) else "one pass"


def _forward(setting: Setting, has_residual: bool, device: torch.device) -> Instance:
    weight, x, *rest = setting.inputs(1 + has_residual, device)
    residual = rest[0] if rest else None

    def exact(dtype: torch.dtype) -> list[Tensor]:
        moved = None if residual is None else for_reference(residual)
        return reference.rms_norm(for_reference(x), for_reference(weight), _EPS, moved, dtype=dtype)

    def plain() -> Tensor:
        return torch.nn.functional.rms_norm(x if residual is None else x + residual, weight.shape, weight, _EPS)

    run = partial(rms_norm, x, weight, _EPS, residual=residual)
    return Instance(run, exact, _route(device), {"PyTorch": lambda: plain})


def _backward(setting: Setting, device: torch.device) -> Instance:
    weight, h, dy, dh = setting.inputs(3, device)

    def exact(dtype: torch.dtype) -> list[Tensor]:
        leaves = [for_reference(each).to(dtype, copy=True).requires_grad_() for each in (h, weight)]
        with torch.enable_grad():
            y = reference.rms_norm(leaves[0], leaves[1], _EPS, dtype=dtype)
            dx, dweight = torch.autograd.grad(y, leaves, for_reference(dy).to(dtype))
        return [dx + for_reference(dh), dweight]

    call = NormBackwardCall(h, weight, dy, dh, _EPS, False, True)
    return Instance(partial(NORM_BACKWARD, call, unchecked), exact, _route(device))


def _rotary(setting: Setting, device: torch.device) -> Instance:
    """q and k together, as a slice of their projection."""
    heads = setting.width // _HEAD
    x = torch.randn(1, setting.tokens, 3 * heads, _HEAD, device=device, dtype=_DTYPE)[:, :, : 2 * heads]
    angles = torch.randn(setting.tokens, _HEAD // 2, device=device)
    inputs = x, angles.cos().to(_DTYPE), angles.sin().to(_DTYPE)
    exact = partial(rotary_reference.rotary, for_reference(x), for_reference(inputs[1]), for_reference(inputs[2]))
    plain = partial(rotary_reference.rotary, *inputs, _DTYPE)
    return Instance(partial(rotary, *inputs), exact, _route(device), {"PyTorch": lambda: plain})


def cases_of(setting: Setting) -> Iterator[Case]:
    for name, activations, build in (
        ("rms_norm", 2, partial(_forward, setting, False)),
        ("rms_norm, with the residual", 4, partial(_forward, setting, True)),
        ("rms_norm, backward", 4, partial(_backward, setting)),
        ("rotary, q and k", 4, partial(_rotary, setting)),
    ):
        moved = activations * setting.tokens * setting.width * _DTYPE.itemsize
        yield Case(name, _DTYPE, setting._asdict(), moved, build)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    widths = (4096,) if quick else (1920, 4096, 8192)
    settings = [Setting(16384, width) for width in widths] if device.type == "cuda" else [Setting(256, 512)]
    for setting in settings:
        yield from cases_of(setting)
