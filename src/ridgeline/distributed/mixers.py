"""Make a model's mixers take shards."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from ridgeline.distributed import api
from ridgeline.distributed.ranks import Ranks, ranks_of
from ridgeline.integrations import patching, short_conv, transformers, vortex
from ridgeline.integrations.patching import Forward, Report
from ridgeline.nn import HyenaMixer, Mamba2Mixer, MambaMixer
from ridgeline.ops.hyena import checks


def _refuse_packing(cu_seqlens: Any) -> None:
    if cu_seqlens is not None:
        raise ValueError("cu_seqlens was given to a context-parallel mixer, expected one sequence in each row")


def _hyena_forward(ranks: Ranks, mixer: HyenaMixer, z: Tensor, *, cu_seqlens: Any = None, **options: Any) -> Any:
    def run(call: Any) -> list[Tensor]:
        checks.block_sequence(call)
        return api.block(call, ranks)

    _refuse_packing(cu_seqlens)
    return mixer._mix(run, z, **options)


def _mamba_forward(
    ranks: Ranks, mixer: MambaMixer, hidden_states: Tensor, *, cu_seqlens: Any = None, **options: Any
) -> Any:
    _refuse_packing(cu_seqlens)
    return mixer._mix(api, {"group": ranks}, hidden_states, **options)


def _mamba2_forward(
    ranks: Ranks, mixer: Mamba2Mixer, hidden_states: Tensor, *, cu_seqlens: Any = None, **options: Any
) -> Any:
    _refuse_packing(cu_seqlens)
    return mixer._mix(hidden_states, **options, functions=(api.causal_conv1d, api.ssd), group=ranks)


_FORWARDS: dict[Any, Any] = {HyenaMixer: _hyena_forward, MambaMixer: _mamba_forward, Mamba2Mixer: _mamba2_forward}


def context_parallel(model: Any, group: Any = None) -> Report:
    """Make every `HyenaMixer`, `MambaMixer` and `Mamba2Mixer` in `model` take this rank's shard, in place.

    Their keywords then mean what those of this package's functions do. Parameters, hooks and the `state_dict` stay as
    they are, and `ridgeline.restore` undoes it. Any other layer that mixes steps, such as attention, sees only the
    shard.

    Args:
        model: A mixer, or a module that contains some.
        group: A process group, a `DeviceMesh` of one dimension, or None for all ranks.
    """
    ranks, report, changes = ranks_of(group), Report(), []
    for name, module in patching.named_modules(model):
        label, (slot, current) = name or "the model", patching.innermost_forward(module)
        if vortex.inspect(module) or transformers.inspect(module) or short_conv.inspect(module):
            raise ValueError(
                f"{label} is a {type(module).__name__}, which cannot take a shard; use ridgeline.nn's mixers"
            )
        for kind, function in _FORWARDS.items():
            if not isinstance(module, kind):
                continue
            if type(module).forward is not kind.forward or not isinstance(current, Forward | None):
                raise ValueError(f"{label} has a forward of its own, expected that of {kind.__name__}")
            changes.append((module, slot, Forward(partial(function, ranks), module)))
            report.replaced[name] = f"{kind.__name__} on shard {ranks.rank + 1} of {ranks.size}"
    if not changes:
        raise ValueError(f"model is a {type(model).__name__} with no HyenaMixer, MambaMixer or Mamba2Mixer in it")
    for module, slot, forward in changes:
        vars(module)[slot] = forward
    return report
