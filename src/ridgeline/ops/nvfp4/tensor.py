"""The container of 4-bit values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.nvfp4 import checks
from ridgeline.ops.nvfp4.calls import SCALE_DTYPE, DequantizeCall
from ridgeline.ops.nvfp4.operations import DEQUANTIZE
from ridgeline.runtime.checks import require_tensor

_CODE_PAIRS = getattr(torch, "float4_e2m1fn_x2", torch.uint8)  # from PyTorch 2.8 on
_FLOAT32 = torch.finfo(torch.float32)


def as_bytes(codes: Any) -> Any:
    return codes.view(torch.uint8) if getattr(codes, "dtype", None) == _CODE_PAIRS else codes


def as_global_scale(value: Any, device: torch.device) -> Any:
    if not isinstance(value, (int, float)):
        return value
    if value != 0 and not _FLOAT32.tiny <= abs(value) <= _FLOAT32.max:
        limits = f"{_FLOAT32.tiny:.1e} to {_FLOAT32.max:.1e}"
        raise ValueError(f"global_scale is {value}, expected a number that float32 holds, from {limits}")
    return torch.full((), value, dtype=torch.float32, device=device)


@dataclass(eq=False, repr=False)
class NVFP4Tensor:
    """4-bit values in the layout of checkpoints: each is its code, times its block's scale, times the global scale.

    Attributes:
        codes: uint8 `(N, K/2)`, E2M1, the even value in the low four bits. There may be more leading axes, or none.
        scales: float8_e4m3fn `(N, K/16)`, in row-major order.
        global_scale: A float32 multiplier: one value, or one for each row.

    Codes may be given as `float4_e2m1fn_x2`, scales as their bytes, and the global scale as a number.
    """

    codes: Tensor
    scales: Tensor
    global_scale: Tensor

    def __post_init__(self) -> None:
        self.codes = as_bytes(require_tensor("codes", self.codes))
        self.global_scale = as_global_scale(self.global_scale, self.codes.device)
        checks.packed(self.codes, self.scales, self.global_scale, self.codes)
        if self.scales.dtype != SCALE_DTYPE:
            self.scales = self.scales.view(SCALE_DTYPE)

    @staticmethod
    def _of_results(codes: Tensor, scales: Tensor, global_scale: Tensor) -> NVFP4Tensor:
        """Skip the checks, which cost the host as much as the call that made the parts."""
        if torch.compiler.is_compiling():
            return NVFP4Tensor(codes, scales, global_scale)
        made = object.__new__(NVFP4Tensor)
        made.codes, made.scales, made.global_scale = codes, scales.view(SCALE_DTYPE), global_scale
        return made

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, `(N, K)`."""
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.shape[-1]))

    @property
    def device(self) -> torch.device:
        """The device of all three parts."""
        return self.codes.device

    @property
    def dtype(self) -> torch.dtype:
        """float32, in which the values are computed."""
        return self.global_scale.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of all three parts."""
        return self.codes.nbytes + self.scales.nbytes + self.global_scale.nbytes

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the values, computed in float32 (or float64, if that is `dtype`) and rounded to `dtype`."""
        return DEQUANTIZE(DequantizeCall(self.codes, self.scales, self.global_scale, dtype), checks.dequantize)[0]

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> NVFP4Tensor:
        """Return the same values on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a device, got {device!r}; for another dtype, use dequantize")
        parts = (self.codes, self.scales.view(torch.uint8), self.global_scale)  # MPS copies no FP8
        return NVFP4Tensor(*(part.to(device, non_blocking=non_blocking) for part in parts))

    def __repr__(self) -> str:
        return f"NVFP4Tensor(shape={tuple(self.shape)}, device={str(self.device)!r})"


def require_packed(name: str, value: object) -> NVFP4Tensor:
    if not isinstance(value, NVFP4Tensor):
        raise TypeError(f"{name} must be an NVFP4Tensor, got {type(value).__name__}; see nvfp4.quantize")
    return value


# So that `torch.load` opens saved ones with its default, `weights_only=True`. It allows a class by this name.
NVFP4Tensor.__module__ = "ridgeline.nvfp4.tensor"
torch.serialization.add_safe_globals([NVFP4Tensor])
