"""Connect operations to autograd.

A call saves its inputs. Its backward operation takes the type that `backward_call` makes of it. A `training_call` is
the same call as a training forward pass: its last result is saved too, and goes to that operation.

A call with a field `saved_parts` returns one result, and after it the tensors that its backward pass needs. That pass
finds them in the place of their gradients. It is their only holder, unless the graph is retained, so it can free each
one when it has used it.

Any call type may have a method `for_backward(results)`, which returns the call with only what the backward pass needs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from ridgeline.runtime import torch_private

# Takes a call, the indices of the fields that need gradients, and the results' gradients.
Backward = Callable[[Any, list[int], Any], Sequence[Tensor]]


def _extended(call_type: Any, name: str, fields: Sequence[str]) -> Any:
    make: Any = NamedTuple
    extended = make(name, [*get_type_hints(call_type).items(), *((field, Tensor | None) for field in fields)])
    extended.__module__, extended.__new__.__defaults__ = call_type.__module__, (None,) * len(fields)
    extended._field_defaults, extended.own_fields = dict.fromkeys(fields), len(call_type._fields)
    return extended


def backward_call(call_type: Any, *names: str) -> Any:
    """Return a call type with further fields for the gradients of its results, and last for what was saved, if any."""
    return _extended(call_type, call_type.__name__.replace("Call", "BackwardCall"), names)


@cache
def call_with_destination(call_type: Any) -> Any:
    """Return the type of a call that also brings the tensor for its first result."""
    extended = _extended(call_type, f"{call_type.__name__}WithDestination", ("destination",))
    extended.own_fields = getattr(call_type, "own_fields", extended.own_fields)
    return extended


def training_call(call_type: Any) -> Any:
    """Return the type of a training forward pass, whose last result is only for its backward pass."""
    training = _extended(call_type, f"Training{call_type.__name__}", ())
    training.saves_last = True
    return training


def without_saved(call: Any, results: Sequence[Any]) -> list[Any]:
    return list(results[:1] if hasattr(call, "saved_parts") else results)


def inputs(call: Any) -> list[int]:
    """Return the indices of the fields of a backward pass's call whose gradients it returns."""
    given = list(call)[: call.own_fields]  # Dynamo in PyTorch 2.7 cannot slice a named tuple
    return [i for i, a in enumerate(given) if isinstance(a, Tensor) and a.is_floating_point()]


def save(ctx: Any, call: Any, results: Sequence[Tensor]) -> None:
    ctx.call = type(call)(*[None if isinstance(a, Tensor) else a for a in call])
    call = call.for_backward(results) if hasattr(call, "for_backward") else call
    extra = results[1:] if hasattr(call, "saved_parts") else results[-1:] if hasattr(call, "saves_last") else ()
    ctx.save_for_backward(*[a if isinstance(a, Tensor) else None for a in call], *extra)


def propagate(ctx: Any, backward: Backward, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Return the gradients of one leading constant and of the call's fields."""
    saved = list(ctx.saved_tensors)
    call = type(ctx.call)(*[c if (t := saved.pop(0)) is None else t for c in ctx.call])
    if saved:
        saved[:0] = gradients[: -len(saved)]
        gradients = saved
        torch_private.release_saved_tensors(ctx)
    wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
    found = dict(zip(wanted, backward(call, wanted, gradients), strict=True))
    return (None, *map(found.get, range(len(ctx.needs_input_grad) - 1)))


class Recorded(torch.autograd.Function):
    """An eager call's node. It costs far less host time than a registered operator's."""

    @staticmethod
    def forward(ctx: Any, passes: tuple[Callable[[Any], list[Tensor]], Any, Backward], *arguments: Any) -> Any:
        run, call_type, ctx.backward_pass = passes
        call = call_type(*arguments)
        results = run(call)
        save(ctx, call, results)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return propagate(ctx, ctx.backward_pass, gradients)


def pull_back(
    function: Callable[..., Sequence[Tensor]], values: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """Return the gradients of `values`, given those of the first results of `function(*values)`."""
    builds_graph = torch.is_grad_enabled()
    stays_attached = builds_graph or torch_private.is_in_functorch((*values, *gradients))  # which forbids new leaves
    with torch_private.recording():
        leaves = [x.view_as(x) if stays_attached and x.requires_grad else x.detach().requires_grad_() for x in values]
        pairs = zip(function(*leaves), gradients, strict=False)
        live = [(result, gradient) for result, gradient in pairs if gradient is not None and result.requires_grad]
        results, weights = [result for result, _ in live], [gradient.to(result.dtype) for result, gradient in live]
        return torch.autograd.grad(results, leaves, weights, create_graph=builds_graph, materialize_grads=True)


def differentiate(
    run: Callable[[Any], list[Tensor]], call: Any, wanted: list[int], gradients: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """Return the gradients of a call's `wanted` fields by running it again."""

    def function(*values: Tensor) -> list[Tensor]:
        replaced = dict(zip(wanted, values, strict=True))
        return run(type(call)(*[replaced.get(i, a) for i, a in enumerate(call)]))

    return pull_back(function, [call[i] for i in wanted], gradients)


def recompute(
    call_type: Any, run: Callable[[Any], list[Tensor]], call: Any, names: Sequence[str] | None = None
) -> list[Tensor]:
    """Serve a call of a `backward_call` type by differentiating `run`, for the named fields or for all."""
    count = len(call_type._fields)
    wanted = inputs(call) if names is None else [call._fields.index(name) for name in names]
    with torch.no_grad():
        plain = call_type(*[a.detach() if isinstance(a, Tensor) else a for a in call[:count]])
        return list(differentiate(run, plain, wanted, call[count:]))
