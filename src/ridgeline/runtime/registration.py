"""Register an operation with PyTorch, so that compilers see one opaque node with a shape rule and a backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "SymInt"}


def register(
    name: str,
    call_type: Any,
    run: Callable[[Any, bool], list[Tensor]],
    differentiable: Callable[[Any], list[Tensor]],
    allocate: Callable[[Any], list[Tensor]],
) -> Any:
    """Return the operator `(training, *call) -> results`. Its backward recomputes through `differentiable`."""
    fields = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in get_type_hints(call_type).items())

    def forward(training: bool, *arguments: Any) -> list[Tensor]:
        return run(call_type(*arguments), training)

    def recompute(gradients: list[Tensor], wanted: list[int], *arguments: Any) -> list[Tensor]:
        def function(*inputs: Tensor) -> list[Tensor]:
            replaced = dict(zip(wanted, inputs, strict=True))
            results = differentiable(call_type(*(replaced.get(i, a) for i, a in enumerate(arguments))))
            return [result.to(gradient.dtype) for result, gradient in zip(results, gradients, strict=True)]

        # Autograd is switched off inside a registered operation; torch.func brings its own.
        pull_back = torch.func.vjp(function, *(arguments[i] for i in wanted))[1]
        return [found.clone(memory_format=torch.contiguous_format) for found in pull_back(list(gradients))]

    def save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        ctx.constants = [None if isinstance(a, Tensor) else a for a in inputs[1:]]
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in inputs[1:]))

    def backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
        arguments = [c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants, strict=True)]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        found = dict(zip(wanted, backward_operator(gradients, wanted, *arguments), strict=True))
        return (None, *(found.get(i) for i in range(len(arguments))))

    def define(suffix: str, function: Callable[..., list[Tensor]], leading: str) -> Any:
        schema = f"({leading}, {fields}) -> Tensor[]"
        return torch.library.custom_op(f"ridgeline::{name}{suffix}", function, mutates_args=(), schema=schema)

    operator = define("", forward, "bool training")
    operator.register_fake(lambda _training, *arguments: allocate(call_type(*arguments)))
    operator.register_autograd(backward, setup_context=save)
    backward_operator = define("_backward", recompute, "Tensor[] gradients, int[] wanted")
    backward_operator.register_fake(lambda _, wanted, *call: [call[i].new_empty(call[i].shape) for i in wanted])
    return getattr(torch.ops.ridgeline, name).default
