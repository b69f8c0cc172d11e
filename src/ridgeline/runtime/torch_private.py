"""The private names of PyTorch that Ridgeline uses, each with a public stand-in for a release that lacks it.

Every eager call asks several of these, so they are bound once, here. The stand-ins give the same results, more slowly.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.modules import module as _modules


def _find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _is_autocast_enabled_here() -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return torch.is_autocast_enabled("cpu") or (accelerator is not None and torch.is_autocast_enabled(accelerator.type))


def _has_no_memory(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() > 0 and tensor.data_ptr() == 0


def _view_of_copy(tensor: Tensor, shape: Any) -> Tensor:
    return tensor.view(shape).clone()


increment_version = _find("_C._increment_version") or torch.autograd.graph.increment_version
is_any_autocast_enabled = _find("_C._is_any_autocast_enabled") or _is_autocast_enabled_here
is_zero_tensor = _find("Tensor._is_zerotensor") or _has_no_memory
unsafe_view = _find("ops.aten._unsafe_view") or _view_of_copy  # whose result autograd does not take for a view
current_device = _find("_C._cuda_getDevice") or torch.cuda.current_device
current_stream = _find("_C._cuda_getCurrentRawStream") or (lambda index: torch.cuda.current_stream(index).cuda_stream)
# These only save time. They are None if they are missing.
TensorGuards = _find("_C._dynamo.guards.TensorGuards")
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda")
cudnn_attention = _find("ops.aten._scaled_dot_product_cudnn_attention")  # which also returns the log-sum-exp

_is_tracing = _find("_C._is_tracing") or torch.jit.is_tracing
_count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_is_in_functorch = _find("_C._are_functorch_transforms_active")
_is_key_included = _find("_C._dispatch_tls_is_dispatch_key_included")
_parse_key = _find("_C._parse_dispatch_key")
_BATCHED_GRADIENTS = _parse_key and _parse_key("VmapMode")  # the older vmap, behind is_grads_batched
_SEES_MODES = all(
    found is not None
    for found in (
        *(_count_dispatch_modes, _is_in_functorch, _is_key_included, _BATCHED_GRADIENTS),
        _find("autograd.forward_ad._current_level"),
    )
)

_AUTOGRAD_KEYS = [_find(f"_C.DispatchKey.{name}") for name in ("AutogradFunctionality", "ADInplaceOrView")]
_set_excluded = _find("_C._SetExcludeDispatchKeyGuard")
_top_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")  # from PyTorch 2.8
_CAN_CLEAR_SAVED = _find("autograd.function.BackwardCFunction.maybe_clear_saved_tensors") is not None
_SEES_HOOKS = all(
    hasattr(nn.Module(), f"_{kind}_hooks") and getattr(_modules, f"_global_{kind}_hooks", None) is not None
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)


def is_eager() -> bool:
    """Whether nothing records, intercepts or transforms operations. In doubt, the dispatcher has to see the call."""
    return _SEES_MODES and not (
        is_compiling()
        or _count_dispatch_modes()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or _is_in_functorch()
        or _is_key_included(_BATCHED_GRADIENTS)
    )


def _is_wrapped_or_dual(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:  # the wrappers of `torch.func` and of batched gradients have none
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_in_functorch(arguments: Iterable[Any]) -> bool:
    return _is_in_functorch() if _SEES_MODES else is_transformed(arguments)


def is_transformed(arguments: Iterable[Any]) -> bool:
    """Whether forward-mode gradients, batched gradients or `torch.func` apply to a call with these arguments."""
    if not _SEES_MODES:
        return not is_compiling() and any(type(a) is Tensor and _is_wrapped_or_dual(a) for a in arguments)
    return (
        forward_ad._current_level >= 0
        or _is_in_functorch()
        # Compiled autograd comes here, and cannot trace this test.
        or (not is_compiling() and _is_key_included(_BATCHED_GRADIENTS))
    )


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Switch autograd on, also inside a registered operator, where the dispatcher has shut it out."""
    if _set_excluded is None or None in _AUTOGRAD_KEYS:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    else:
        with _set_excluded(_AUTOGRAD_KEYS[0], False), _set_excluded(_AUTOGRAD_KEYS[1], False), torch.enable_grad():
            yield


def release_saved_tensors(ctx: Any) -> None:
    """Let go of them before the backward pass ends, unless the graph is retained. This only saves memory."""
    if _CAN_CLEAR_SAVED:
        ctx.maybe_clear_saved_tensors()


def may_have_hooks(module: nn.Module) -> bool:
    return not _SEES_HOOKS or bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> list[Any]:
    """Return those that run before or after its forward. If they cannot be seen, an unknown one stands for them."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()] if _SEES_HOOKS else [object()]


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place. This only serves a check, so in doubt nothing has changed."""
    return getattr(tensor, "_version", 0)


def has_saved_tensor_hooks() -> bool:
    """This only saves time, so in doubt there are none."""
    return _top_saved_tensor_hooks is not None and _top_saved_tensor_hooks(True) is not None


def may_have_global_hooks() -> bool:
    return not _SEES_HOOKS or bool(
        _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )
