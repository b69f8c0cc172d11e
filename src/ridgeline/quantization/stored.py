"""Find the quantised weights among a checkpoint's tensors. Their names and dtypes show the format of each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.nn import fp8
from ridgeline.ops.nvfp4.calls import BLOCK, SCALE_DTYPE
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor, as_bytes
from ridgeline.quantization import schemes
from ridgeline.runtime import checks
from ridgeline.runtime.e4m3 import E4M3, NAN_BYTE
from ridgeline.runtime.launch import ceil_div

_STACKED = re.compile(r"(?P<owner>.*)\.(?P<layers>gate_up|up|down)_proj")
_FP8_SCALES = ("weight_scale", "weight_scale_inv")  # both multiply


class FP8Weight(NamedTuple):
    codes: Tensor
    scales: Tensor
    block: tuple[int, int] | None

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return fp8.expanded(*self, dtype)


Weight = NVFP4Tensor | FP8Weight


def take(tensors: dict[str, Tensor], key: str) -> Tensor:
    if key not in tensors:
        raise ValueError(f"{key} is missing")
    return tensors.pop(key)


def _is_packed(key: str, tensor: Tensor, layout: schemes.Layout) -> bool:
    return key.endswith(f".{layout.codes}") and (layout.codes != "weight" or as_bytes(tensor).dtype == torch.uint8)


def quantised_layers(tensors: dict[str, Tensor], layout: schemes.Layout) -> dict[str, str]:
    """Return the name of each, with the key of its codes."""
    found = {key.rpartition(".")[0]: key for key, tensor in tensors.items() if _is_packed(key, tensor, layout)}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if part == "weight" and tensor.dtype == E4M3 and any(f"{name}.{own}" in tensors for own in _FP8_SCALES):
            found[name] = key
    return found


def unstack(tensors: dict[str, Tensor], layout: schemes.Layout) -> None:
    """Rewrite 4-bit experts that are stored stacked as views of one expert each. Their K may be either axis."""
    suffixes = [part.removeprefix("weight") for part in layout[:3]]
    for key in [key for key, tensor in tensors.items() if tensor.dim() == 3 and as_bytes(tensor).dtype == torch.uint8]:
        if not (key.endswith(suffixes[0]) and (match := _STACKED.fullmatch(stem := key.removesuffix(suffixes[0])))):
            continue
        codes, layers = as_bytes(tensors.pop(key)), match["layers"].split("_")
        scales, global_scale = (
            take(tensors, f"{stem}_weight{suffix}" if f"{stem}_weight{suffix}" in tensors else stem + suffix)
            for suffix in suffixes[1:]
        )
        if scales.dim() != 3 or len(scales) != len(codes):
            raise ValueError(
                f"the scales of {key} have shape {tuple(scales.shape)}, expected those of {len(codes)} experts"
            )
        if codes.shape[1] != scales.shape[1]:
            codes, scales = codes.mT, scales.mT
        if global_scale.numel() not in (1, len(codes), len(codes) * len(layers)):
            raise ValueError(f"{key} has {global_scale.numel()} global scales, expected one, or one for each expert")
        global_scale = global_scale.reshape(min(global_scale.numel(), len(codes)), -1).expand(len(codes), len(layers))
        for expert, own in enumerate(zip(codes, scales, global_scale, strict=True)):
            for layer, *parts in zip(layers, *(part.tensor_split(len(layers)) for part in own), strict=True):
                keys = [f"{match['owner']}.{expert}.{layer}_proj.{part}" for part in layout[:3]]
                tensors |= zip(keys, parts, strict=True)


def _take_nvfp4(tensors: dict[str, Tensor], name: str, shape: Sequence[int], layout: schemes.Layout) -> NVFP4Tensor:
    keys = [f"{name}.{part}" for part in (layout.codes, layout.scales, layout.global_scale)]
    codes, scales, global_scale = (as_bytes(take(tensors, key)) for key in keys)
    outputs, width = shape
    if width % BLOCK:
        raise ValueError(f"{keys[0]} belongs to a layer with {width} inputs, expected a multiple of {BLOCK}")
    for key, part, dtype, values in ((keys[0], codes, torch.uint8, 2), (keys[1], scales, SCALE_DTYPE, BLOCK)):
        checks.shape(key, part, (outputs, width // values), f"(N, K/{values})")
        if part.dtype not in (dtype, torch.uint8):
            raise ValueError(f"{key} has dtype {part.dtype}, expected {dtype}")
    if global_scale.numel() != 1:
        checks.shape(keys[2], global_scale.squeeze(-1), (outputs,), "one value, or (N,)")
    schemes.check_scales(name, layout, codes, scales, global_scale)
    return NVFP4Tensor(codes, scales, global_scale.float().reciprocal() if layout.divides else global_scale.float())


def _take_fp8(tensors: dict[str, Tensor], name: str, shape: Sequence[int], scheme: schemes.Scheme) -> FP8Weight:
    key = next(f"{name}.{own}" for own in _FP8_SCALES if f"{name}.{own}" in tensors)
    codes, scales = tensors.pop(f"{name}.weight"), tensors.pop(key)
    checks.shape(f"{name}.weight", codes, tuple(shape), "(N, K)")
    if (codes.view(torch.uint8) & NAN_BYTE == NAN_BYTE).any():
        raise ValueError(f"{name}.weight holds a NaN")
    if scales.dtype not in checks.FLOATS:
        raise ValueError(f"{key} has dtype {scales.dtype}, expected a float of 16 bits or more")
    if not ((scales := scales.float()).isfinite() & (scales >= 0)).all():
        raise ValueError(f"{key} holds a NaN, an infinity or a negative scale")
    if scales.numel() == 1 or scales.shape in ((shape[0],), (shape[0], 1)):
        return FP8Weight(codes, scales.flatten().expand(shape[0]), None)
    for block in scheme.fp8_blocks:
        rows, columns = map(ceil_div, shape, block)
        if scales.shape in ((rows, columns), (rows, 1, columns, 1)):
            return FP8Weight(codes, scales.view(rows, columns), block)
    raise ValueError(f"{key} has shape {tuple(scales.shape)}, expected one value, (N,), or one for each block")


def take_weight(tensors: dict[str, Tensor], name: str, shape: Sequence[int], scheme: schemes.Scheme) -> Weight | Tensor:
    """Remove a layer's weights from `tensors`, whatever their format, and check them against its `(N, K)`."""
    key = f"{name}.{scheme.layout.codes}"
    if key in tensors and _is_packed(key, tensors[key], scheme.layout):
        return _take_nvfp4(tensors, name, shape, scheme.layout)
    if any(f"{name}.{own}" in tensors for own in _FP8_SCALES):
        if f"{name}.weight" in tensors and tensors[f"{name}.weight"].dtype == E4M3:
            return _take_fp8(tensors, name, shape, scheme)
        take(tensors, key)
    dense = take(tensors, f"{name}.weight")
    checks.shape(f"{name}.weight", dense, tuple(shape), "(N, K)")
    if dense.dtype not in checks.FLOATS:
        raise ValueError(f"{name}.weight has dtype {dense.dtype}, expected a dense or an NVFP4 weight")
    return dense
