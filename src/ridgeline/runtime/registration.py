"""Register an operation with PyTorch, so that compilers see one opaque node with a shape rule and a backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from ridgeline.runtime import autograd

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    torch.dtype: "ScalarType",
}


class Signature(NamedTuple):
    name: str
    call_type: Any
    schema_names: Mapping[str, str]  # of those fields whose arguments are called otherwise


def _define(signature: Signature, function: Callable[..., list[Tensor]], leading: str) -> Any:
    hints, names = get_type_hints(signature.call_type), signature.schema_names
    fields = ", ".join(f"{_SCHEMA_TYPES[kind]} {names.get(field, field)}" for field, kind in hints.items())
    schema = f"({leading}, {fields}) -> Tensor[]"
    return torch.library.custom_op(f"ridgeline::{signature.name}", function, mutates_args=(), schema=schema)


def register(
    signature: Signature,
    run: Callable[[Any, bool], list[Tensor]],
    allocate: Callable[[Any], list[Tensor]],
    backward: autograd.Backward,
) -> Any:
    """Return the operator `(training, *call) -> results`."""
    call_type = signature.call_type

    def forward(training: bool, *arguments: Any) -> list[Tensor]:
        return run(call_type(*arguments), training)

    def save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        autograd.save(ctx, call_type(*inputs[1:]), output)

    operator = _define(signature, forward, "bool training")
    operator.register_fake(lambda _training, *arguments: allocate(call_type(*arguments)))
    operator.register_autograd(lambda ctx, found: autograd.propagate(ctx, backward, found), setup_context=save)
    return getattr(torch.ops.ridgeline, signature.name).default


def opaque(signature: Signature, backward: autograd.Backward) -> autograd.Backward:
    """Return a backward that compilers do not look into. Its gradients must be dense and share no memory."""

    def run(gradients: list[Tensor], wanted: list[int], *arguments: Any) -> list[Tensor]:
        return list(backward(signature.call_type(*arguments), wanted, list(gradients)))

    operator = _define(signature._replace(name=f"{signature.name}_backward"), run, "Tensor[] gradients, int[] wanted")
    operator.register_fake(lambda _, wanted, *call: [call[i].new_empty(call[i].shape) for i in wanted])
    return lambda call, wanted, gradients: operator(gradients, wanted, *call)


def recomputing(signature: Signature, differentiable: Callable[[Any], list[Tensor]]) -> autograd.Backward:
    """Return an opaque backward that runs `differentiable` again."""

    def recompute(call: Any, wanted: list[int], gradients: list[Tensor]) -> list[Tensor]:
        found = autograd.differentiate(differentiable, call, wanted, gradients)
        return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]

    return opaque(signature, recompute)
