"""Apply a checkpoint's stored matrix to a module's input or output, through the Hadamard kernel where it can be."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ridgeline.ops.hadamard.api import hadamard
from ridgeline.runtime.layouts import working_dtype

HADAMARD_KINDS, GENERAL_KIND = ("hadamard", "random-hadamard"), "random-matrix"
_LEAST_BLOCK = 8  # a smaller one saves little of the product, and costs a launch


class Scheme(NamedTuple):
    """One group of a compressed-tensors `transform_config`, but for where it applies."""

    name: str
    kind: str
    head_dim: int | None
    randomize: bool = False
    position: int = -1  # later groups wrap earlier ones


def hadamard_matrix(size: int) -> Tensor:
    """Return W, for which `x @ W` is the transform with scale 1."""
    with torch.autocast("cpu", enabled=False):
        return hadamard(torch.eye(size, dtype=torch.float32, device="cpu"), 1.0)


def _factors(matrix: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return signs, a core and a block size, for which the matrix is `diag(signs) @ kron(core, H)`."""
    size, signs = len(matrix), torch.where(matrix[:, 0] < 0, -1, 1).to(torch.int8)
    unsigned, block = matrix * signs[:, None], size & -size
    while block > 1 and block >= min(_LEAST_BLOCK, size):
        core, sylvester = unsigned[::block, ::block].contiguous(), hadamard_matrix(block)
        starts_so = torch.equal(unsigned[:block, :block], core[0, 0] * sylvester)  # spares most whole products
        if starts_so and torch.equal(unsigned, core.kron(sylvester)):
            return signs, core, block
        block //= 2
    return signs, unsigned, 1


class StoredRotation(nn.Module):
    """`x @ W[order][:, order]` on blocks of the last axis, over `sqrt(n)` for the Hadamard kinds.

    Layers that share a matrix share this module. Its buffers are integers, which `to` does not round.
    """

    signs: Tensor | None
    core: Tensor | None  # the bits of float32
    order: Tensor | None
    reverse_order: Tensor | None

    def __init__(self, scheme: Scheme, matrix: Tensor, order: Tensor | None) -> None:
        super().__init__()
        self.scheme, self.size = scheme, len(matrix)
        self.scale = self.size**-0.5 if scheme.kind in HADAMARD_KINDS else 1.0
        signs, core, self.block = _factors(matrix.float())
        self.register_buffer("signs", signs if (signs < 0).any() else None)
        self.register_buffer("core", None if core.numel() == 1 and core == 1 else core.contiguous().view(torch.int32))
        self.register_buffer("order", None if order is None else order.to(torch.int64, copy=True))
        self.register_buffer("reverse_order", None if order is None else order.argsort())

    @property
    def is_plain(self) -> bool:
        """Whether it is `hadamard(x, block_size=size)`."""
        return self.scheme.kind in HADAMARD_KINDS and next(self.buffers(), None) is None

    def matrix(self) -> Tensor:
        """Return W."""
        matrix = hadamard_matrix(self.block)
        matrix = matrix if self.core is None else self.core.cpu().view(torch.float32).kron(matrix)
        return matrix if self.signs is None else matrix * self.signs.cpu()[:, None]

    def _times_core(self, x: Tensor, transposed: bool) -> Tensor:
        if self.core is None:
            return x
        core = self.core.view(torch.float32).to(x.dtype)
        if self.block == 1:
            return x @ (core.T if transposed else core)
        return ((core if transposed else core.T) @ x.unflatten(-1, (-1, self.block))).flatten(-2)

    def forward(self, x: Tensor, inverse: bool = False) -> Tensor:
        transposed = inverse and self.scheme.kind in HADAMARD_KINDS  # the other kind stores its inverse
        y = (x if self.core is None else x.to(working_dtype(x))).unflatten(-1, (x.shape[-1] // self.size, self.size))
        y = y if self.order is None else y[..., self.reverse_order]
        y = self._times_core(y, True) if transposed else y
        y = hadamard(y, self.scale, block_size=self.block, inverse=transposed, signs=self.signs)
        y = y if transposed else self._times_core(y, False)
        return (y if self.order is None else y[..., self.order]).flatten(-2).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.scheme.kind}, size={self.size}"


def rotate_input(name: str, module: nn.Module, args: tuple[Any, ...], *, inverse: bool) -> tuple[Any, ...]:
    return module.get_submodule(name)(args[0], inverse), *args[1:]


def rotate_output(name: str, module: nn.Module, _args: Any, output: Tensor, *, inverse: bool) -> Tensor:
    return module.get_submodule(name)(output, inverse)


def attach(module: nn.Module, rotation: StoredRotation, location: str, inverse: bool) -> None:
    """The names and the order are those of compressed-tensors."""
    name = f"{rotation.scheme.name}_{location}"
    module.add_module(name, rotation)
    if location == "input":
        module.register_forward_pre_hook(partial(rotate_input, name, inverse=inverse), prepend=True)
    else:
        module.register_forward_hook(partial(rotate_output, name, inverse=inverse))


def attached(module: nn.Module) -> list[tuple[Any, str, bool]]:
    """Return a module's rotations, each with its location and whether it is inverted."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    locations = {rotate_input: "input", rotate_output: "output"}
    return [
        (module.get_submodule(hook.args[0]), locations[hook.func], hook.keywords["inverse"])
        for hook in hooks
        if isinstance(hook, partial) and hook.func in (rotate_input, rotate_output)
    ]
