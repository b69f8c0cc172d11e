"""A linear layer with 4-bit weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.nn.quantized import Mergeable, QuantizedLinear, change_class
from ridgeline.ops.hadamard import checks as hadamard_checks
from ridgeline.ops.hadamard.api import hadamard
from ridgeline.ops.nvfp4 import api, checks
from ridgeline.ops.nvfp4.calls import BLOCK, SCALE_DTYPE, LinearCall
from ridgeline.ops.nvfp4.operations import LINEAR
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor, require_packed
from ridgeline.runtime.checks import integer, require_beside, shape
from ridgeline.runtime.dispatch import autocast

_BUFFERS = ("codes", "scales", "global_scale")
_ROTATION = "rotation_size"


class _Weight(NVFP4Tensor, Mergeable):
    def __reduce_ex__(self, _protocol: Any) -> Any:
        """It is saved and copied as a plain one, without its layer."""
        return NVFP4Tensor, (self.codes, self.scales, self.global_scale)


class NVFP4Linear(QuantizedLinear):
    """`nn.Linear` with frozen NVFP4 weights, which start as zeros. The input and the bias have gradients.

    It is a subclass so that adapter libraries can wrap it, but `weight` is an `NVFP4Tensor`. Its parts are the buffers
    `codes`, `scales` (as bytes, which every device and collective can carry) and `global_scale`. `to` moves them and
    never changes their dtypes.

    With `rotation`, it multiplies `hadamard(input, block_size=rotation)` by weights that were rotated alike, and a
    fourth buffer, `rotation_size`, records that in the `state_dict`.
    """

    codes: Tensor
    scales: Tensor
    global_scale: Tensor
    rotation: int | None = None
    _awaits_weights = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        rotation: int | None = None,
    ) -> None:
        nn.Module.__init__(self)
        in_features, out_features = integer("in_features", in_features, 0), integer("out_features", out_features, 0)
        if in_features % BLOCK:
            raise ValueError(f"in_features is {in_features}, expected a multiple of {BLOCK}")
        zeros = [torch.zeros(out_features, in_features // n, dtype=torch.uint8, device=device) for n in (2, BLOCK)]
        self._hold(NVFP4Tensor(zeros[0], zeros[1], torch.ones((), dtype=torch.float32, device=device)))
        self._set_rotation(rotation)
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        )
        self._awaits_weights, self.dense_dtype = True, dtype or torch.get_default_dtype()

    @classmethod
    def from_weight(
        cls, weight: NVFP4Tensor, bias: Tensor | None = None, *, rotation: int | None = None
    ) -> NVFP4Linear:
        """Return a layer that shares the memory of `weight`, `(N, K)` and already rotated, and of `bias`."""
        layer = cls(0, 0, bias=False)
        layer._hold(require_packed("weight", weight))
        layer._set_rotation(rotation)
        if bias is not None:
            shape("bias", require_beside("bias", bias, weight.codes), (layer.out_features,), "(N,)")
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, bias.requires_grad)
            layer.dense_dtype = bias.dtype
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, search: bool = True, rotation: int | None = None) -> NVFP4Linear:
        """Return a quantised layer that shares the bias of `linear`. It synchronises, to refuse NaN and infinity."""
        require_finite("weight", linear.weight)
        weight = api.quantize(linear.weight, search=search, rotation=rotation)
        layer = cls.from_weight(weight, linear.bias, rotation=rotation)
        layer.dense_dtype = linear.weight.dtype
        return layer.train(linear.training)

    def _hold(self, weight: NVFP4Tensor) -> None:
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}, expected (N, K)")
        self.out_features, self.in_features = weight.shape
        scale = weight.global_scale.reshape(() if weight.global_scale.numel() == 1 else -1)
        for name, part in zip(_BUFFERS, (weight.codes, weight.scales.view(torch.uint8), scale), strict=True):
            self.register_buffer(name, part.contiguous())
        self._awaits_weights = False

    def _set_rotation(self, rotation: int | None) -> None:
        if (rotation := hadamard_checks.as_size("rotation", rotation)) is not None:
            hadamard_checks.blocks("rotation", rotation, "the input", self.in_features)
            self.rotation = rotation
            self.register_buffer(_ROTATION, torch.tensor(rotation, device=self.codes.device))

    @property
    def weight(self) -> NVFP4Tensor:  # type: ignore[override]
        """The weights, which share the buffers' memory."""
        weight = _Weight(self.codes, self.scales, self.global_scale)
        weight.layer = self
        return weight

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the dense `(N, K)` weights that give the same results, by default in `dense_dtype`."""
        dtype = dtype or self.dense_dtype
        if self.rotation is None:
            return self.weight.dequantize(dtype)
        with torch.autocast(self.codes.device.type, enabled=False):
            rotated = self.weight.dequantize(torch.promote_types(dtype, torch.float32))
            return hadamard(rotated, block_size=self.rotation, inverse=True).to(dtype)

    def make_dense(self, weight: Tensor) -> None:
        """Turn into an `nn.Linear` with these weights, in place."""
        super().make_dense(weight)
        vars(self).pop("rotation", None)
        vars(self).pop("_awaits_weights", None)

    def forward(self, input: Tensor) -> Tensor:
        """Map `(..., in_features)` to `(..., out_features)`."""
        x = autocast(input) if self.rotation is None else hadamard(input, block_size=self.rotation)
        return LINEAR(LinearCall(x, self.codes, self.scales, self.global_scale, self.bias), checks.linear)[0]

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.rotation is None else f", rotation={self.rotation}")

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set the initial zeros again, as `to_empty` needs. Weights that were quantised or loaded stay."""
        if not self._awaits_weights:
            return
        self.codes.zero_()
        self.scales.zero_()
        self.global_scale.fill_(1)
        if self.rotation is not None:
            self.get_buffer(_ROTATION).fill_(self.rotation)
        if self.bias is not None:
            self.bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> NVFP4Linear:
        if self.codes.is_meta:  # whatever it held before is gone
            self._awaits_weights = True
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Refuse what a copy would round, and take a global scale of either shape and the weights' rotation."""
        for name in _BUFFERS:
            key, dtype = prefix + name, getattr(self, name).dtype
            if isinstance(found := state_dict.get(key), Tensor):
                if name == "scales" and found.dtype == SCALE_DTYPE:
                    state_dict[key] = found.view(dtype)
                elif found.dtype != dtype:
                    raise TypeError(f"{key} has dtype {found.dtype}, expected {dtype}")
                if name == "global_scale" and found.shape in {(), (self.out_features,)} - {self.global_scale.shape}:
                    self.global_scale = self.global_scale.new_empty(found.shape)
        if isinstance(found := state_dict.get(prefix + _ROTATION), Tensor) and not found.is_meta:
            self._set_rotation(int(found))
        if prefix + "codes" in state_dict:
            self._awaits_weights = False
        super()._load_from_state_dict(state_dict, prefix, *rest)


def require_finite(name: str, weight: Tensor) -> None:
    if weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"{name} holds a NaN or an infinity, which NVFP4 cannot store")


def convert(linear: nn.Module, weight: NVFP4Tensor, rotation: int | None = None) -> None:
    """Turn an `nn.Linear` into an `NVFP4Linear` in place."""
    linear.dense_dtype = linear.get_parameter("weight").dtype  # type: ignore[assignment]
    del linear.weight
    change_class(linear, NVFP4Linear)
    NVFP4Linear._hold(linear, weight)  # type: ignore[arg-type]
    NVFP4Linear._set_rotation(linear, rotation)  # type: ignore[arg-type]
