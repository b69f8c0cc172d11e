"""The same MLP by PyTorch, eager and compiled, and by Liger. Each takes `x` and the three weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ridgeline.bench.baselines import optional

Function = Callable[..., Any]


def _eager(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(silu(linear(x, gate)) * linear(x, up), down)


def bare(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The three GEMMs and nothing else, which is not an MLP."""
    linear(x, up)
    return linear(linear(x, gate), down)


@lru_cache(1)
def _compiled(case: object) -> Function:
    torch.compiler.reset()  # or the earlier shapes would use up Dynamo's limit, and it would run eagerly
    return torch.compile(_eager, fullgraph=True, dynamic=False)


def _swiglu(package: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(package.LigerSiLUMulFunction.apply(linear(x, gate), linear(x, up)), down)


def functions(device: torch.device, case: object, with_slow: bool) -> dict[str, Callable[[], Function]]:
    """Return what prepares each baseline. The slow ones compile or tune for each `case`, which takes up to minutes."""
    baselines: dict[str, Callable[[], Function]] = {"eager": lambda: _eager}
    if device.type != "cuda":
        return baselines
    if with_slow:
        baselines["torch.compile"] = partial(_compiled, case)
    if swiglu := optional("liger_kernel.ops.swiglu"):
        baselines["Liger swiglu"] = lambda: partial(_swiglu, swiglu)
    if with_slow and (fused := optional("liger_kernel.ops.mlp")):
        baselines["Liger MLP"] = lambda: fused.LigerMLPFunction.apply
    return baselines
