"""Launch transform.metal. It has only been emulated, so each variant is checked when it is first used."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.ops.hadamard import calls, matrices, portable
from ridgeline.ops.hadamard.calls import HadamardCall
from ridgeline.runtime.dispatch import report_fallback
from ridgeline.runtime.launch import ceil_div

LARGEST_SIZE = 8192  # whose float32 values fill a threadgroup's 32 KiB
_ELEMENTS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"}
_HELD, _SIMD_VALUES, _LEAST_TILE = 16, 512, 2048
_MOST_SIGNS = 2**31  # the kernel counts them in 32 bits
_LEAST_TOLERANCE = 1e-5


class Variant(NamedTuple):
    size: int
    dtype: torch.dtype
    inverse: bool
    has_signs: bool

    @property
    def tile(self) -> int:
        """Whole blocks, and whole SIMD groups."""
        odd = self.size // (self.size & -self.size)
        return max(self.size, _LEAST_TILE if odd == 1 else odd * _SIMD_VALUES)

    def source(self) -> str:
        order, power = matrices.factors(self.size)
        rows = (sum(1 << j for j, entry in enumerate(row) if entry < 0) for row in matrices.core(order, self.inverse))
        macros = {
            "ELEMENT": _ELEMENTS[self.dtype],
            "POWER": power,
            "ORDER": order,
            "TILE": self.tile,
            "CORE_ROWS": ", ".join(map(str, rows)),
            "SIGNS_FIRST": int(self.has_signs and not self.inverse),
            "SIGNS_LAST": int(self.has_signs and self.inverse),
        }
        text = Path(__file__).with_name("transform.metal").read_text()
        return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + text


def is_on_apple(x: Tensor) -> bool:
    return x.is_mps


def _launch(library: Any, variant: Variant, call: HadamardCall) -> Tensor:
    x, y, threads = call.x.contiguous(), calls.results(call)["y"], variant.tile // _HELD
    # Without signs the buffer is not read, and any will do.
    signs, count = (
        (x, 1) if call.signs is None else (1 - 2 * call.signs.signbit().float().contiguous(), len(call.signs))
    )
    scales = map(float, calls.split_scale(call.scale, variant.size, x.dtype))
    grid = ceil_div(x.numel(), variant.tile) * threads
    library.hadamard(x, y, signs, x.numel(), count, *scales, threads=grid, group_size=threads)
    return y


def _is_right(library: Any, variant: Variant, device: torch.device) -> bool:
    """Try more than one threadgroup, beside the PyTorch fallback on the CPU."""
    rows = torch.randn(
        variant.tile // variant.size + 2, variant.size, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    x, signs = rows[1:].to(variant.dtype), rows[0] if variant.has_signs else None
    call = HadamardCall(x.float(), signs, None, None, variant.inverse)
    found = _launch(library, variant, call._replace(x=x.to(device), signs=None if signs is None else signs.to(device)))
    with torch.autocast("cpu", enabled=False):
        right = portable.hadamard(call._replace(x=x.double()))[0]
    tolerance = max(torch.finfo(variant.dtype).eps, _LEAST_TOLERANCE)
    return torch.allclose(found.cpu().double(), right, rtol=tolerance, atol=tolerance)


@cache
def _library(variant: Variant, device: torch.device) -> Any:
    """Return it, or why it cannot be used."""
    try:
        library = torch.mps.compile_shader(variant.source())
        return library if _is_right(library, variant, device) else "its Metal kernel gave a wrong result when checked"
    except (RuntimeError, SyntaxError) as error:  # PyTorch raises the second for a shader that does not compile
        return f"its Metal kernel does not run here: {error}"


def transform(call: HadamardCall) -> Tensor | None:
    """Return None for what the PyTorch fallback has to take."""
    x, size = call.x, calls.size_of(call)
    if x.dtype not in _ELEMENTS or size > LARGEST_SIZE or not 0 < x.shape[-1] < _MOST_SIGNS or x.numel() == 0:
        return None
    variant = Variant(size, x.dtype, call.inverse, call.signs is not None)
    if isinstance(library := _library(variant, x.device), str):
        report_fallback("hadamard", library)
        return None
    return _launch(library, variant, call)
