"""Register an operation with PyTorch, so that compilers see one opaque node with a shape rule and a backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from ridgeline.runtime import autograd

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float | None: "float?",
    torch.dtype: "ScalarType",
}


def _define(name: str, call_type: Any, function: Callable[..., list[Tensor]], leading: str) -> Any:
    fields = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in get_type_hints(call_type).items())
    schema = f"({leading}, {fields}) -> Tensor[]"
    return torch.library.custom_op(f"ridgeline::{name}", function, mutates_args=(), schema=schema)


def register(
    name: str,
    call_type: Any,
    run: Callable[[Any, bool], list[Tensor]],
    allocate: Callable[[Any], list[Tensor]],
    backward: autograd.Backward,
) -> Any:
    """Return the operator `(training, *call) -> results`."""

    def forward(training: bool, *arguments: Any) -> list[Tensor]:
        return run(call_type(*arguments), training)

    def save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        autograd.save(ctx, call_type(*inputs[1:]), output)

    operator = _define(name, call_type, forward, "bool training")
    operator.register_fake(lambda _training, *arguments: allocate(call_type(*arguments)))
    operator.register_autograd(lambda ctx, found: autograd.propagate(ctx, backward, found), setup_context=save)
    return getattr(torch.ops.ridgeline, name).default


def opaque(name: str, call_type: Any, backward: autograd.Backward) -> autograd.Backward:
    """Return a backward that compilers do not look into. Its gradients must be dense and share no memory."""

    def run(gradients: list[Tensor], wanted: list[int], *arguments: Any) -> list[Tensor]:
        return list(backward(call_type(*arguments), wanted, list(gradients)))

    operator = _define(f"{name}_backward", call_type, run, "Tensor[] gradients, int[] wanted")
    operator.register_fake(lambda _, wanted, *call: [call[i].new_empty(call[i].shape) for i in wanted])
    return lambda call, wanted, gradients: operator(gradients, wanted, *call)


def recomputing(name: str, call_type: Any, differentiable: Callable[[Any], list[Tensor]]) -> autograd.Backward:
    """Return an opaque backward that runs `differentiable` again."""

    def recompute(call: Any, wanted: list[int], gradients: list[Tensor]) -> list[Tensor]:
        found = autograd.differentiate(differentiable, call, wanted, gradients)
        return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]

    return opaque(name, call_type, recompute)
