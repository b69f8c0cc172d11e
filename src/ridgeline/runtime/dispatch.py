"""Choose between kernel and PyTorch fallback."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ridgeline.runtime import autograd, registration, switches
from ridgeline.runtime import device as devices
from ridgeline.runtime.plans import Implementation, Plans, holds_values
from ridgeline.runtime.torch_private import increment_version, is_any_autocast_enabled, is_eager, is_transformed

_NEEDS_GRADIENTS = "gradients are needed and there is no backward kernel (for inference, use torch.no_grad())"
_HIGHER_ORDER = "second derivatives, forward-mode or batched gradients and torch.func have no kernel"
NO_FLOAT64 = "there is no float64 kernel"
_warned: set[str] = set()
OPERATIONS: list[Operation] = []


class FallbackWarning(UserWarning):
    """A CUDA tensor took the PyTorch fallback."""


class FallbackError(RuntimeError):
    """A CUDA tensor would have taken the PyTorch fallback under RIDGELINE_STRICT=1."""


def report_fallback(name: str, reason: str) -> None:
    message = f"ridgeline's {name} takes the PyTorch fallback: {reason}"
    if switches.is_on("RIDGELINE_STRICT"):
        raise FallbackError(f"{message}. RIDGELINE_STRICT forbids this.")
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


def autocast(tensor: Any) -> Any:
    """Cast an activation as autocast would cast the input of a convolution."""
    if not is_any_autocast_enabled() or not isinstance(tensor, Tensor):
        return tensor
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and kind != "meta"
    return tensor.to(torch.get_autocast_dtype(kind)) if eligible and torch.is_autocast_enabled(kind) else tensor


def autocast_weight(weight: Any) -> Any:
    """The same for a weight. Autocast keeps a parameter's cast until its region ends, which decoding relies on."""
    if is_any_autocast_enabled() and type(weight) is torch.nn.Parameter and weight.is_cuda and is_eager():
        weight = torch.einsum("...", weight)  # the only operation on its list that can leave values as they are
    return autocast(weight)


def without_autocast(run: Implementation, call: Any) -> list[Tensor]:
    """Run PyTorch's operations in the dtypes that they are given."""
    kind = call[0].device.type
    casts = is_any_autocast_enabled() and kind != "meta"
    with torch.autocast(kind, enabled=False) if casts else contextlib.nullcontext():
        return run(call)


def needs_gradients(call: Any) -> bool:
    return torch.is_grad_enabled() and any([isinstance(a, Tensor) and a.requires_grad for a in call])  # noqa: C419 (Dynamo)


def unchecked(call: Any) -> None:
    """The check of a call that is built from one that has passed its own."""


def as_list(results: Callable[[Any], dict[str, Tensor]]) -> Implementation:
    return lambda call: list(results(call).values())


def _are_plain(arguments: Any) -> bool:
    return all(holds_values(a) for a in arguments if isinstance(a, Tensor))


def _in_place(plan: Implementation, call: Any, updates: tuple[str, ...]) -> list[Tensor]:
    """Run a plan whose kernels overwrite the fields in `updates` themselves, and tell autograd so."""
    increment_version([getattr(call, field) for field in updates])
    return plan(call)


def _copying_states(run: Implementation, call: Any, updates: tuple[str, ...]) -> list[Tensor]:
    """Run what returns new states as its last results, and copy those into the fields in `updates`."""
    states = [getattr(call, field) for field in updates]
    if states:  # the backward pass needs the old values
        call = type(call)(*[a.clone() if any(a is state for state in states) else a for a in call])
    results = run(call)
    returned = len(results) - len(states)
    for i, state in enumerate(states):
        state.copy_(results[returned + i])
    return results[:returned]


class Operation:
    """One operation's implementations. Each takes a `call`: a named tuple of arguments, led by a tensor.

    An eager call is checked and planned once for each signature, and then goes straight to its plan.
    Compilers, tensor subclasses and lazy views see `torch.ops.ridgeline.<name>` instead.

    Args:
        plan: Takes a call and the fields that it updates in place, and returns what runs such calls on the GPU.
        allocate: Returns empty results, with the shapes and strides that every path gives.
        why_no_kernel: Returns why no kernel takes a call, or None.
        backward: Returns the gradients of a call's inputs; see `runtime.autograd`.
        gradients: In place of `backward`: computes them from other operations.
        backward_pass: In place of both: computes them in a way that can be neither traced nor differentiated. With
            none of the three, a call that needs gradients takes the PyTorch fallback.
        plans_portable: Off NVIDIA's GPUs, run the PyTorch fallback as a plan, with no further checks or copies. Its
            results must be new and laid out as by `allocate`, and the checks must not read values.
        training_forward: Returns the operation on a `training_call` that takes a call if it needs gradients, or None.
        has_portable_backward: `backward` also serves the PyTorch fallback, where autograd would save more.
        schema_names: Fields that the registered operator knows by another name. Programs saved by `torch.export` hold
            `name` and those of the arguments, so neither may change once it is released.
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
        backward: Operation | None = None,
        gradients: autograd.Backward | None = None,
        backward_pass: autograd.Backward | None = None,
        plans_portable: bool = False,
        training_forward: Callable[[Any], Operation | None] = lambda _: None,
        has_portable_backward: bool = False,
        schema_names: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.call_type = call_type
        self.plans = Plans()
        self._plan = plan
        self._portable = portable
        self._allocate = allocate
        self._why_no_kernel = why_no_kernel
        self.backward = backward
        self._training_forward = training_forward
        self._only_recomputes = backward is not None and not has_portable_backward
        self._plans_portable = plans_portable
        gradients = self._gradients if backward else gradients
        signature = registration.Signature(name, call_type, schema_names or {})
        if backward_pass is not None:
            gradients = partial(self._run_pass, backward_pass, registration.opaque(signature, backward_pass))
        self._has_gradients = gradients is not None
        self._passes = (partial(self._run, training=False), call_type, gradients)
        gradients = gradients or registration.recomputing(signature, self._run_portable)
        self.registered = registration.register(signature, self._run, allocate, gradients)
        OPERATIONS.append(self)

    def __call__(self, call: Any, check: Callable[[Any], None], updates: tuple[str, ...] = ()) -> list[Tensor]:
        """Check and run a call. The fields named in `updates` receive the last results, in place."""
        eager = is_eager()
        if eager and (plan := self.plans.find((check, updates), call)):
            return _in_place(plan, call, updates) if updates else plan(call)
        check(call)
        if eager and _are_plain(call):
            return self._first_eager_call(call, check, updates)
        return _copying_states(self._traced, call, updates)

    def into(self, out: Tensor, call: Any) -> list[Tensor]:
        """Run a checked call without gradients. Its first result goes to `out`, and the others are returned.

        It saves a copy where that result is part of a larger tensor. The operation's plan must be ready for it.
        """
        if is_eager() and _are_plain(call) and self._why_portable(call, False) is None:
            call = autograd.call_with_destination(self.call_type)(*call, out)
            first, *others = self._cached(call, "into", (), self._plan)(call)
        else:
            first, *others = self(call, unchecked)
        if first is not out:
            out.copy_(first)
        return others

    def _first_eager_call(self, call: Any, check: Callable[[Any], None], updates: tuple[str, ...]) -> list[Tensor]:
        """Choose what runs the call, and cache it if it can serve later ones as it is."""
        training = needs_gradients(call)
        if training and self._has_gradients and not self._is_left_to_autograd(call):
            if updates:
                return _copying_states(self._record, call, updates)
            return self._cached(call, check, updates, lambda *_: self._record)(call)
        if self._why_portable(call, training) is None:
            return _in_place(self._cached(call, check, updates, self._plan), call, updates)
        if self._is_portable_plan(call):
            return self._cached(call, check, updates, lambda *_: self._run_portable)(call)
        return _copying_states(partial(self._run, training=training), call, updates)

    def _traced(self, call: Any) -> list[Tensor]:
        """Run a call that a compiler, a transform, a dispatch mode or a tensor subclass has to see."""
        if not is_compiling() and is_transformed(call):
            self._report(call, _HIGHER_ORDER)
            return self._run_portable(call)
        training = needs_gradients(call)
        if not (training and self._has_gradients):
            return self.registered(training, *call)
        if forward := self._training_forward(call):
            return forward.registered(False, *call)[:-1]
        return autograd.without_saved(call, self.registered(False, *call))

    def _cached(self, call: Any, check: Any, updates: tuple[str, ...], make: Callable[..., Any]) -> Implementation:
        return self.plans.get((check, updates), call, partial(make, call, updates))

    def _record(self, call: Any) -> list[Tensor]:
        if forward := self._training_forward(call):
            return list(autograd.Recorded.apply(forward._passes, *call)[:-1])
        return autograd.without_saved(call, autograd.Recorded.apply(self._passes, *call))

    def _is_left_to_autograd(self, call: Any) -> bool:
        """Whether the backward pass would only run the PyTorch fallback again."""
        return self._only_recomputes and self._why_portable(call, False) is not None

    def _gradients(self, call: Any, wanted: list[int], gradients: Sequence[Tensor | None]) -> Sequence[Tensor]:
        backward, (dy, *rest) = cast(Operation, self.backward), gradients
        saved = {backward.call_type._fields[-1]: rest.pop()} if hasattr(call, "saves_last") else {}
        if torch.is_grad_enabled() or is_transformed((*call, *gradients)):
            self._report(call, _HIGHER_ORDER)
            return autograd.differentiate(self._run_portable, call, wanted, [dy, *rest])
        if dy is None:
            y = self._allocate(call)[0]
            dy = y.new_zeros(()).expand(y.shape)
        call = backward.call_type(*call, dy, *rest, **saved)
        found = dict(zip(autograd.inputs(call), backward(call, unchecked), strict=True))
        return [found[i] for i in wanted]

    def _run_pass(
        self, direct: autograd.Backward, opaque: autograd.Backward, call: Any, wanted: list[int], given: Any
    ) -> Sequence[Any]:
        if given[0] is None:
            return [None] * len(wanted)
        if torch.is_grad_enabled() or is_transformed((*call, given[0])):
            self._report(call, _HIGHER_ORDER)
            return autograd.differentiate(self._run_portable, call, wanted, given[:1])
        return (direct if is_eager() and _are_plain((*call, given[0])) else opaque)(call, wanted, given)

    def _why_portable(self, call: Any, training: bool) -> str | None:
        return (
            devices.why_no_kernels(call[0].device)
            or (NO_FLOAT64 if call[0].dtype is torch.float64 else None)
            or (_NEEDS_GRADIENTS if training else self._why_no_kernel(call))
        )

    def _is_portable_plan(self, call: Any) -> bool:
        return self._plans_portable and not call[0].is_cuda and devices.why_no_kernels(call[0].device) is not None

    def _report(self, call: Any, reason: str) -> None:
        if call[0].is_cuda or not devices.why_no_kernels(call[0].device):
            report_fallback(self.name, reason)

    def _run(self, call: Any, training: bool) -> list[Tensor]:
        reason = self._why_portable(call, training and self.backward is None)
        if reason is None:
            return self._cached(call, None, (), self._plan)(call)
        self._report(call, reason)
        found = self._run_portable(call)
        if self._is_portable_plan(call):
            return found
        # The copy gives both paths the same layout, and results that are no views of larger buffers.
        return [out.copy_(result) for out, result in zip(self._allocate(call), found, strict=True)]

    def _run_portable(self, call: Any) -> list[Tensor]:
        return without_autocast(self._portable, call)
