"""Have the backward pass run a Mamba mixer again from its projection, so that 2 of its 5 activations are kept."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ridgeline.nn import layers
from ridgeline.runtime import torch_private
from ridgeline.runtime.dispatch import needs_gradients

_LEAST_VALUES = 2**25  # of a projection. With fewer, the host's time would count, and the memory would not.
_PURE = ("torch.nn.modules.", "transformers.", "ridgeline.")  # whose layers do the same when they are called again


def _is_repeatable(mixer: nn.Module) -> bool:
    inner = [layer for name, child in mixer.named_children() if name != "in_proj" for layer in child.modules()]
    is_pure = all(type(layer).__module__.startswith(_PURE) for layer in inner)
    return is_pure and not layers.is_hooked(*inner) and all(map(layers.is_plain, mixer.parameters()))


def _as_it_is(module: Any, tensors: list[Tensor]) -> Any:
    """Return a copy that keeps what the module holds now, and list its tensors.

    Before the backward pass, `functional_call` puts other weights back, and a training loop may freeze some.
    """
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _buffers=dict(module._buffers))
    copy._parameters = {
        name: None if own is None else own.view_as(own) if own.requires_grad else own.detach()
        for name, own in module._parameters.items()
    }
    tensors += [own for own in copy._parameters.values() if own is not None]
    copy._modules = {name: _as_it_is(child, tensors) for name, child in module.named_children() if name != "in_proj"}
    return copy


def recomputed(run: Callable[[Any, Tensor], Any], mixer: nn.Module, projected: Tensor) -> Any:
    """Return `run(mixer, projected)`. A second run ends before the last GEMM.

    There is none if the caller has its own plan for saved tensors, such as gradient checkpointing.
    """
    is_worth_it = torch_private.is_eager() and needs_gradients([projected]) and projected.numel() >= _LEAST_VALUES
    if not is_worth_it or torch_private.has_saved_tensor_hooks() or not _is_repeatable(mixer):
        return run(mixer, projected)
    weights: list[Tensor] = []
    kept, versions = _as_it_is(mixer, weights), list(map(torch_private.version_of, weights))

    def again(projected: Tensor) -> Any:
        if list(map(torch_private.version_of, weights)) != versions:
            raise RuntimeError("a weight of a Mamba mixer was changed in place between its forward and backward passes")
        return run(kept, projected)

    return checkpoint(again, projected, use_reentrant=False)
