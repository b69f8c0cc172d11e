"""What the modules with frozen, quantised weights share, and what lets peft read and merge into them."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """In place, so that its hooks and every reference to it stay good. accelerate's hooks hold its bound `forward`."""
    for slot in ("forward", "_old_forward"):
        if getattr(vars(module).get(slot), "__func__", None) is type(module).forward:
            vars(module)[slot] = MethodType(kind.forward, module)
    module.__class__ = kind


class Quantized(nn.Module):
    """Its buffers hold the weights. `to` moves them, and never changes their dtypes.

    Attributes:
        dense_dtype: What the weights would have if they were dense. It follows `to`.
    """

    dense_dtype = torch.float32

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        own = list(self._buffers.values())

        def without_casts(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_cast = result.dtype != tensor.dtype and any(tensor is buffer for buffer in own)
            return tensor.to(result.device) if is_cast else result

        self.dense_dtype = fn(torch.empty(0, dtype=self.dense_dtype, device=next(self.buffers()).device)).dtype
        return super()._apply(without_casts, recurse)

    def _become(self, kind: type[nn.Module], weights: dict[str, Tensor]) -> None:
        """Turn into a dense module with these frozen parameters."""
        for name in ("dense_dtype", *self._buffers):
            self._buffers.pop(name, None)
            vars(self).pop(name, None)
        change_class(self, kind)
        others = dict(self._parameters)
        self._parameters.clear()
        self._parameters |= {name: nn.Parameter(each, requires_grad=False) for name, each in weights.items()} | others


class QuantizedLinear(Quantized, nn.Linear):
    """It is a subclass of `nn.Linear` so that adapter libraries can wrap it."""

    codes: Tensor

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the dense `(N, K)` weights that give the same results, by default in `dense_dtype`."""
        raise NotImplementedError

    def make_dense(self, weight: Tensor) -> None:
        """Turn into an `nn.Linear` with these weights, in place."""
        self._become(nn.Linear, {"weight": weight.detach()})

    @property
    def W_q(self) -> Tensor:
        """peft calls `dequantize` of a layer that has this."""
        return self.codes

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name == "weight" and isinstance(value, Mergeable) and value.layer is self):  # as peft's `unload` does
            super().__setattr__(name, value)


class Mergeable:
    """Those uses of a layer's `weight.data` by which peft merges an adapter. A write makes the layer dense.

    Rounding the sum again would lose most of an adapter, whose changes are smaller than the steps between codes.
    """

    layer: Any

    @property
    def data(self) -> Any:
        return self if isinstance(self.layer, QuantizedLinear) else self.layer.weight.data

    @data.setter
    def data(self, values: Tensor) -> None:
        self.copy_(values)

    def clone(self) -> Tensor:
        return self.layer.dequantize()

    def copy_(self, values: Tensor) -> Tensor:
        if isinstance(layer := self.layer, QuantizedLinear):
            layer.make_dense(values.to(layer.codes.device, layer.dense_dtype).view(layer.out_features, -1))
        return layer.weight.data.copy_(values)

    def __add__(self, other: Tensor) -> Tensor:
        return self.layer.dequantize(torch.float32) + other

    def __iadd__(self, other: Tensor) -> Tensor:  # type: ignore[misc]
        return self.copy_(self + other)
