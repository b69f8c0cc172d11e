"""Choose between kernel and portable path."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ridgeline.runtime import device as devices
from ridgeline.runtime import registration

Implementation = Callable[[Any], list[Tensor]]

_PLAIN_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_FACTS = attrgetter("shape", "dtype", "device")
_TRACKED_FACTS = attrgetter("shape", "dtype", "device", "requires_grad")
_MAX_PLANS = 4096
_NEEDS_GRADIENTS = "gradients are needed and there is no backward kernel (for inference, use torch.no_grad())"
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """A CUDA tensor took the portable path."""


class FallbackError(RuntimeError):
    """A CUDA tensor would have taken the portable path under RIDGELINE_STRICT=1."""


def _report_fallback(name: str, reason: str) -> None:
    message = f"ridgeline's {name} takes the portable path: {reason}"
    if os.environ.get("RIDGELINE_STRICT", "0") not in ("", "0"):
        raise FallbackError(f"{message}. RIDGELINE_STRICT forbids this.")
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


def autocast(tensor: Any) -> Any:
    """Cast an activation as autocast would cast the input of a convolution."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(tensor, Tensor):
        return tensor
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and kind != "meta"
    return tensor.to(torch.get_autocast_dtype(kind)) if eligible and torch.is_autocast_enabled(kind) else tensor


def _is_eager() -> bool:
    """Whether nothing records, intercepts or transforms operations."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or _is_transformed()
    )


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _signature(call: Any) -> tuple[Any, ...]:
    """Return all that checks and plans may depend on."""
    facts = _TRACKED_FACTS if torch.is_grad_enabled() else _FACTS
    return tuple([(facts(a), a.stride()) if type(a) in _PLAIN_TENSORS else a for a in call])


class Operation:
    """One operation's implementations. Each takes a `call`: a named tuple of arguments, led by a tensor.

    An eager call is checked and planned once for each signature, and then goes straight to its plan.
    Compilers and tensor subclasses see `torch.ops.ridgeline.<name>` instead.

    Args:
        plan: Takes a call and the fields that it updates in place, and returns what runs such calls on the GPU.
        allocate: Returns empty results, with the shapes and strides that every path gives.
        why_no_kernel: Returns why no kernel takes a call, or None.
    """

    def __init__(
        self,
        name: str,
        call_type: Any,
        *,
        plan: Callable[[Any, tuple[str, ...]], Implementation],
        portable: Implementation,
        allocate: Implementation,
        why_no_kernel: Callable[[Any], str | None] = lambda _: None,
    ) -> None:
        self.name = name
        self.plans: dict[Any, Implementation] = {}
        self._plan = plan
        self._portable = portable
        self._allocate = allocate
        self._why_no_kernel = why_no_kernel
        self.registered = registration.register(name, call_type, self._run, self._run_portable, allocate)

    def __call__(self, call: Any, check: Callable[[Any], None], updates: tuple[str, ...] = ()) -> list[Tensor]:
        """Check and run a call. The fields named in `updates` receive the results after the first, in place."""
        eager = _is_eager()
        if eager:
            try:
                plan = self.plans.get((check, updates, _signature(call)))
            except (TypeError, RuntimeError):  # an argument that `check` will name
                plan = None
            if plan is not None:
                return self._update(plan, call, updates) if updates else plan(call)

        check(call)
        tensors = [a for a in call if isinstance(a, Tensor)]
        training = torch.is_grad_enabled() and any([t.requires_grad for t in tensors])  # noqa: C419 (Dynamo)
        eager = eager and all(type(t) in _PLAIN_TENSORS for t in tensors)
        if eager and self._why_portable(call, training) is None:
            return self._update(self._planned(call, check, updates), call, updates)

        targets = [getattr(call, field) for field in updates]
        if updates:  # the backward pass needs the old values
            call = type(call)(*[a.clone() if any(a is target for target in targets) else a for a in call])
        if eager:
            results = self._run(call, training)
        elif not torch.compiler.is_compiling() and _is_transformed():
            self._why_portable(call, True, report=True)
            results = self._run_portable(call)
        else:
            results = self.registered(training, *call)
        for i, target in enumerate(targets):
            target.copy_(results[1 + i])
        return results[:1] if updates else results

    @staticmethod
    def _update(plan: Implementation, call: Any, updates: tuple[str, ...]) -> list[Tensor]:
        torch.autograd.graph.increment_version([getattr(call, field) for field in updates])
        return plan(call)

    def _planned(self, call: Any, check: Any, updates: tuple[str, ...]) -> Implementation:
        key = (check, updates, _signature(call))
        plan = self.plans.get(key)
        if plan is None:
            if len(self.plans) >= _MAX_PLANS:
                self.plans.clear()
            plan = self.plans[key] = self._plan(call, updates)
        return plan

    def _why_portable(self, call: Any, training: bool, report: bool = False) -> str | None:
        device = call[0].device
        no_kernels = devices.why_no_kernels(device)
        reason = (
            no_kernels
            or ("there is no float64 kernel" if call[0].dtype is torch.float64 else None)
            or (_NEEDS_GRADIENTS if training else self._why_no_kernel(call))
        )
        if report and reason and (device.type == "cuda" or not no_kernels):
            _report_fallback(self.name, reason)
        return reason

    def _run(self, call: Any, training: bool) -> list[Tensor]:
        if self._why_portable(call, training, report=True) is None:
            return self._planned(call, None, ())(call)
        # The copy gives both paths the same layout, and results that are no views of larger buffers.
        return [out.copy_(result) for out, result in zip(self._allocate(call), self._run_portable(call), strict=True)]

    def _run_portable(self, call: Any) -> list[Tensor]:
        kind = call[0].device.type
        casts = torch._C._is_any_autocast_enabled() and kind != "meta"
        with torch.autocast(kind, enabled=False) if casts else contextlib.nullcontext():
            return self._portable(call)
