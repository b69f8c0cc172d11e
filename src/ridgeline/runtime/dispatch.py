"""Choose between kernel and portable path, and register operations with PyTorch."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ridgeline.runtime import device as devices

Implementation = Callable[..., list[Tensor]]
NEEDS_GRADIENTS = "gradients are needed and there is no backward kernel (for inference, use torch.no_grad())"
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """A CUDA tensor took the portable path."""


class FallbackError(RuntimeError):
    """A CUDA tensor would have taken the portable path under RIDGELINE_STRICT=1."""


def report_fallback(name: str, reason: str) -> None:
    message = f"ridgeline's {name} takes the portable path: {reason}"
    if os.environ.get("RIDGELINE_STRICT", "0") not in ("", "0"):
        raise FallbackError(f"{message}. RIDGELINE_STRICT forbids this.")
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


def needs_gradients(arguments: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if argument is not None and isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def _is_traced(tensor: Tensor) -> bool:
    """Whether something that records or intercepts operations needs to see the registered one."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def autocast(tensor: Tensor) -> Tensor:
    """Cast an activation as autocast would cast the input of a convolution."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(tensor, Tensor):
        return tensor
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and kind != "meta"
    return tensor.to(torch.get_autocast_dtype(kind)) if eligible and torch.is_autocast_enabled(kind) else tensor


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch._C._is_any_autocast_enabled() and device.type != "meta":
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


class Operation:
    """One operation's implementations. All take the same checked arguments, the first of them a tensor.

    Eager calls go straight to an implementation, which saves the dispatcher's host time. Compilers see
    `torch.ops.ridgeline.<name>`, whose backward recomputes through the portable path.

    Args:
        schema: The arguments, in the syntax of `torch.library`.
        allocate: Returns empty results with the shapes and strides that both implementations give.
        why_not_kernel: Returns why the kernel cannot take these arguments, or None.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        kernel: Implementation,
        portable: Implementation,
        allocate: Implementation,
        why_not_kernel: Callable[..., str | None] = lambda *_: None,
    ) -> None:
        self.name = name
        self._kernel = kernel
        self._portable = portable
        self._allocate = allocate
        self._why_not_kernel = why_not_kernel

        forward = torch.library.custom_op(
            f"ridgeline::{name}", self._run_registered, mutates_args=(), schema=f"(bool training, {schema}) -> Tensor[]"
        )
        forward.register_fake(lambda _training, *arguments: allocate(*arguments))
        forward.register_autograd(self._backward, setup_context=self._save)
        backward = torch.library.custom_op(
            f"ridgeline::{name}_backward",
            self._recompute_gradients,
            mutates_args=(),
            schema=f"(Tensor[] gradients, int[] wanted, {schema}) -> Tensor[]",
        )
        backward.register_fake(
            lambda _gradients, wanted, *arguments: [arguments[i].new_empty(arguments[i].shape) for i in wanted]
        )
        self.registered = getattr(torch.ops.ridgeline, name).default
        self._registered_backward = getattr(torch.ops.ridgeline, f"{name}_backward").default

    def __call__(self, *arguments: Any) -> list[Tensor]:
        training = needs_gradients(arguments)
        if _is_traced(arguments[0]):
            return self.registered(training, *arguments)
        return self._run(training or _is_transformed(), arguments)

    def update(self, states: list[Tensor], *arguments: Any) -> Tensor:
        """Return the first result, and write the others into `states`, which are among the arguments."""
        if not (_is_traced(arguments[0]) or _is_transformed() or needs_gradients(arguments)):
            if self._why_portable(False, arguments) is None:
                torch.autograd.graph.increment_version(states)
                return self._kernel(*arguments, into=states)[0]
        else:  # the backward pass needs the old values
            arguments = tuple(a.clone() if any(a is state for state in states) else a for a in arguments)
        result, *updated = self(*arguments)
        for state, new in zip(states, updated, strict=True):
            state.copy_(new)
        return result

    def _why_portable(self, training: bool, arguments: Sequence[Any]) -> str | None:
        first = arguments[0]
        if reason := devices.why_no_kernels(first.device):
            return reason
        if first.dtype is torch.float64:
            return "there is no float64 kernel"
        return NEEDS_GRADIENTS if training else self._why_not_kernel(*arguments)

    def _run(self, training: bool, arguments: Sequence[Any]) -> list[Tensor]:
        reason = self._why_portable(training, arguments)
        if reason is None:
            return self._kernel(*arguments)
        device = arguments[0].device
        if device.type == "cuda" or devices.why_no_kernels(device) is None:
            report_fallback(self.name, reason)
        return self._run_portable(*arguments)

    def _run_portable(self, *arguments: Any) -> list[Tensor]:
        with _without_autocast(arguments[0].device):
            results = self._portable(*arguments)
        # The copy gives both paths the same layout, and results that are no views of larger buffers.
        return [out.copy_(result) for out, result in zip(self._allocate(*arguments), results, strict=True)]

    def _run_registered(self, training: bool, *arguments: Any) -> list[Tensor]:
        return self._run(training, arguments)

    @staticmethod
    def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        arguments = inputs[1:]
        ctx.constants = [None if isinstance(a, Tensor) else a for a in arguments]
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in arguments))

    def _backward(self, ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
        arguments = [c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants, strict=True)]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        found = dict(zip(wanted, self._registered_backward(gradients, wanted, *arguments), strict=True))
        return (None, *(found.get(i) for i in range(len(arguments))))

    def _recompute_gradients(self, gradients: list[Tensor], wanted: list[int], *arguments: Any) -> list[Tensor]:
        def forward(*inputs: Tensor) -> list[Tensor]:
            replaced = dict(zip(wanted, inputs, strict=True))
            with _without_autocast(arguments[0].device):
                results = self._portable(*(replaced.get(i, a) for i, a in enumerate(arguments)))
            return [result.to(gradient.dtype) for result, gradient in zip(results, gradients, strict=True)]

        # Autograd is switched off inside a registered operation; torch.func brings its own.
        pull_back = torch.func.vjp(forward, *(arguments[i] for i in wanted))[1]
        return [found.clone(memory_format=torch.contiguous_format) for found in pull_back(list(gradients))]
