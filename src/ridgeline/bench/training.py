"""Training on long sequences: Hyena's backward passes, packed sequences, and one rank's share of a split sequence.

A float64 backward pass over all channels would take minutes, so results are checked on the first and the last few.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ridgeline.bench import baselines, training_problems
from ridgeline.bench.case import Case, Instance, for_reference
from ridgeline.bench.training_problems import Problem, Setting
from ridgeline.distributed.ranks import Ranks
from ridgeline.runtime.dispatch import unchecked

_BACKWARD_TARGET, _VORTEX_TARGET, _PACKED_TARGET, _SHARD_TARGET = 3.0, 8.0, 1.2, 1.6
_CUDNN_TARGET, _CUDNN_LENGTH = 1.25, 8192
_SEQUENCES, _MANY_SEQUENCES = 16, 64
_RANKS = 3
_FEW_GROUPS = 4  # enough to check sequences, though not the weights' gradients
_SLOW_ROUNDS = 3


class _Mirror(Ranks):
    """The middle one of three ranks that hold the same shard, with copies in place of the collectives."""

    def __init__(self) -> None:
        self.rank, self.size = 1, _RANKS

    def gather(self, own: Tensor) -> Tensor:
        return own.expand(self.size, *own.shape).contiguous()

    def add_up(self, stacked: Tensor) -> Tensor:
        return stacked.sum(0)


def _ends(tensor: Tensor, axis: int | None, problem: Problem) -> Tensor:
    """Return the first and the last few groups."""
    if axis is None:
        return tensor
    count = min(problem.checked_groups, problem.groups // 2) * (tensor.shape[axis] // problem.groups)
    return torch.cat([tensor.narrow(axis, 0, count), tensor.narrow(axis, -count, count)], axis)


def _instance(
    problem: Problem,
    run: Callable[[], Any],
    define: Callable[..., Tensor],
    checked: Sequence[int] | None,
    **others: Any,
) -> Instance:
    """`run` returns the output, or the gradients of all inputs, of which those in `checked` are compared."""
    axes = [problem.output_axis] if checked is None else [problem.axes[i] for i in checked]

    def decode(results: Any) -> list[Tensor]:
        chosen = [results] if checked is None else [results[i] for i in checked]
        return [_ends(x, axis, problem) for x, axis in zip(chosen, axes, strict=True)]

    def exact(dtype: torch.dtype) -> list[Tensor]:
        ends = [for_reference(_ends(x, axis, problem)) for x, axis in zip(problem.inputs, problem.axes, strict=True)]
        with torch.set_grad_enabled(checked is not None):
            leaves = [(x.double() if dtype == torch.float64 else x.detach()).requires_grad_() for x in ends]
            y = define(*leaves, dtype=dtype)
            if checked is None:
                return [y]
            dy = _ends(problem.dy, problem.output_axis, problem).to(y).expand_as(y)
            return list(torch.autograd.grad(y, [leaves[i] for i in checked], dy))

    return Instance(run, exact, problem.route, others, decode)


def _passes(problem: Problem, both: bool, function: Callable[..., Tensor], **options: Any) -> Callable[[], Any]:
    bound = partial(function, **options)
    return (
        partial(baselines.both_passes, bound, problem.inputs, problem.dy) if both else partial(bound, *problem.inputs)
    )


def _backward(problem: Problem) -> Instance:
    operation, call = problem.backward()
    return _instance(problem, partial(operation, call, unchecked), problem.definition, range(len(problem.inputs)))


def _against_vortex(problem: Problem) -> Instance:
    vortex = {"vtx autograd": problem.vortex} if baselines.vortex() else {}
    run = _passes(problem, True, problem.function)
    return _instance(problem, run, problem.definition, range(len(problem.inputs)), **vortex)


def _against_cudnn(problem: Problem) -> Instance:
    run = _passes(problem, True, problem.function)
    return _instance(problem, run, problem.definition, range(len(problem.inputs)), **problem.cudnn)


def _packed(count: int, both: bool, problem: Problem) -> Instance:
    axis, length = 3 - problem.output_axis, problem.dy.shape[3 - problem.output_axis]
    cuts = torch.randint(length, (count - 1,), generator=torch.Generator().manual_seed(0)).sort().values
    bounds = [0, *cuts.tolist(), length]

    def define(*inputs: Tensor, dtype: torch.dtype) -> Tensor:
        parts = [
            [x.narrow(axis, a, b - a) if x.dim() == 3 else x for x in inputs] for a, b in pairwise(bounds) if a < b
        ]
        return torch.cat([problem.definition(*part, dtype=dtype) for part in parts], axis)

    run = _passes(problem, both, problem.function, cu_seqlens=torch.tensor(bounds, device=problem.dy.device))
    whole = {"one sequence": lambda: _passes(problem, both, problem.function)}
    return _instance(problem, run, define, problem.own_gradients if both else None, **whole)


def _shard(both: bool, problem: Problem) -> Instance:
    axis = 3 - problem.output_axis

    def define(*inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """Only the middle shard has a gradient. The last one's output adds its own to it."""
        whole = [torch.cat([x.detach(), x, x.detach()], axis) if x.dim() == 3 else x for x in inputs]
        _, own, later = problem.definition(*whole, dtype=dtype).chunk(_RANKS, axis)
        return own + (later - later.detach())

    run = _passes(problem, both, problem.on_shard, group=_Mirror())
    timed = [i for i in problem.own_gradients if problem.inputs[i].dim() == 3]
    plain = {"plain call": lambda: _passes(problem, both, problem.function)}
    return _instance(problem, run, define, timed if both else None, **plain)


def _plain(both: bool, problem: Problem) -> Instance:
    timed = [i for i in problem.own_gradients if problem.inputs[i].dim() == 3]
    problem = replace(problem, checked_groups=min(problem.checked_groups, _FEW_GROUPS), route="")
    return _instance(problem, _passes(problem, both, problem.function), problem.definition, timed if both else None)


def _case(
    setting: Setting, name: str, build: Callable[[Problem], Instance], passes: Sequence[int], **facts: Any
) -> Case:
    """`passes` holds 0 for the forward pass and 1 for the backward one."""
    moved = sum(setting.moved_bytes[i] for i in passes)
    return Case(
        f"{setting.label}, {name}",
        setting.dtype,
        setting.shape,
        moved,
        lambda device: build(training_problems.build(setting, device)),
        **facts,
    )


def plain_case(setting: Setting, both: bool) -> Case:
    return _case(setting, "both passes" if both else "forward", partial(_plain, both), [0, 1] if both else [0])


def backward_case(setting: Setting, target: float | None = None) -> Case:
    return _case(setting, "backward", _backward, [1], target=target)


def packed_case(setting: Setting, count: int, both: bool, target: float | None = None) -> Case:
    name, passes = ("both passes", [0, 1]) if both else ("forward", [0])
    build = partial(_packed, count, both)
    return _case(setting, f"{count} packed, {name}", build, passes, interleaved=True, baseline_target=target)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    has_targets = on_gpu and not quick
    base = (
        Setting("filter", 7, 4096, 8192 if quick else 65536)
        if on_gpu
        else Setting("filter", 7, 64, 2048, torch.float32)
    )
    hyena = [replace(base, kind=kind, taps=taps) for kind in ("filter", "block") for taps in (7, 128, None)]
    mamba = [replace(base, kind=kind) for kind in ("conv", "scan")]
    others = [replace(base, kind="fft_conv", taps=128), replace(base, kind="modal_filter", dtype=torch.float32)]

    def target(value: float) -> float | None:
        return value if has_targets else None

    for setting in (*hyena, *others, *([] if quick else [replace(base, kind="fft_conv", taps=None)])):
        yield backward_case(setting, target(_BACKWARD_TARGET))
    for setting in hyena:
        facts: dict[str, Any] = {"baseline_target": target(_VORTEX_TARGET), "rounds": _SLOW_ROUNDS}
        yield _case(setting, "both passes", _against_vortex, [0, 1], **facts)
    if quick:
        return

    if on_gpu:
        short_block = replace(base, kind="block", length=_CUDNN_LENGTH)
        yield _case(short_block, "both passes", _against_cudnn, [0, 1], baseline_target=_CUDNN_TARGET)
    for both, name in ((False, "forward"), (True, "both passes")):
        passes = [0, 1] if both else [0]
        for setting in (*hyena, *mamba):
            yield packed_case(setting, _SEQUENCES, both, target(1 / _PACKED_TARGET))
            facts = {"interleaved": True, "baseline_target": target(1 / _SHARD_TARGET)}
            yield _case(setting, f"a shard, {name}", partial(_shard, both), passes, **facts)
        yield from (packed_case(setting, _MANY_SEQUENCES, both) for setting in hyena)

    neighbours: list[dict[str, Any]] = [
        {"length": base.length // 8 - 1},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
    ]
    for changes in neighbours if on_gpu else []:
        yield from (backward_case(replace(setting, **changes)) for setting in hyena)
