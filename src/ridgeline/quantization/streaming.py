"""Run a model that lies in the host's memory on a device, a block at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost lists. A smaller unit would miss the weights that a parent reads."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _blocks(child)


def blocks(model: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys(_blocks(model)))


def _tensors(module: nn.Module) -> set[Tensor]:
    return {*module.parameters(), *module.buffers()}


@contextmanager
def _moved(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    originals = {tensor: tensor.data for tensor in tensors}
    try:
        for tensor in originals:
            widens = device.type == "cpu" and tensor.dtype in (torch.float16, torch.bfloat16)  # most CPUs are slow so
            tensor.data = tensor.data.to(device, torch.float32 if widens else None)
        yield
    finally:
        for tensor, data in originals.items():
            tensor.data = data


def resident(model: nn.Module, chosen: Iterable[nn.Module], device: torch.device) -> AbstractContextManager[None]:
    """Put the chosen blocks on `device`, and what is in no block. A CPU computes in float32."""
    rest = _tensors(model).difference(*map(_tensors, blocks(model)))
    return _moved(rest.union(*map(_tensors, chosen)), device)


@contextmanager
def streamed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The same for each block during its call."""
    with ExitStack() as whole, ExitStack() as current:

        def bring(block: nn.Module, _: Any) -> None:
            current.close()
            current.enter_context(_moved(_tensors(block), device))

        whole.enter_context(resident(model, (), device))
        for block in blocks(model):
            whole.enter_context(block.register_forward_pre_hook(bring))  # type: ignore[arg-type]
        yield
