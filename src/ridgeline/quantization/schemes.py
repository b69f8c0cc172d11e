"""How compressed-tensors and ModelOpt describe NVFP4 checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.io.checkpoints import CONFIG, MODELOPT_CONFIG, read_json
from ridgeline.ops.nvfp4.calls import BLOCK, SCALE_DTYPE
from ridgeline.quantization import transforms
from ridgeline.runtime import checks
from ridgeline.runtime.e4m3 import NAN_BYTE

SCHEME_KEYS = ("quantization_config", "compression_config")
_FORMAT, _FP8_FORMAT, _MIXED_FORMAT = "nvfp4-pack-quantized", "float-quantized", "mixed-precision"
_MINUS_ZERO = 0x80  # in E4M3
_MAGNITUDES = 0x77  # a byte's two codes without their signs
_PRESETS, _FP8_PRESETS = ("NVFP4", "NVFP4A16"), ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")
_ALGORITHMS: tuple[str, ...] = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")  # whose weights are the same
_FP8_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_FP8_STRATEGIES, _FP8_BLOCK = ("tensor", "channel", "block"), 128
_MODELOPT_LAYERS = "quant_cfg.json"  # where its first releases listed a mixed checkpoint's layers
_FP8_WEIGHTS = {"num_bits": 8, "type": "float", "symmetric": True}
_WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": BLOCK, "symmetric": True}


class Layout(NamedTuple):
    """The names of a quantised layer's tensors."""

    codes: str
    scales: str
    global_scale: str
    divides: bool  # by the global scale


COMPRESSED_TENSORS = Layout("weight_packed", "weight_scale", "weight_global_scale", divides=True)
MODELOPT = Layout("weight", "weight_scale", "weight_scale_2", divides=False)


class Scheme(NamedTuple):
    layout: Layout
    rotations: list[transforms.Rule]
    fp8_blocks: set[tuple[int, int]]  # the sizes of block that may share an FP8 scale


def check_scales(name: str, layout: Layout, codes: Tensor, scales: Tensor, global_scale: Tensor) -> None:
    """Refuse a layer's stored scales if no quantiser could have meant them."""
    key, bits = f"{name}.{layout.scales}", scales.view(torch.uint8)
    if (bits & NAN_BYTE == NAN_BYTE).any():
        raise ValueError(f"{key} holds a NaN")
    if (bits > _MINUS_ZERO).any():
        raise ValueError(f"{key} holds a negative scale")
    largest = (bits % _MINUS_ZERO).max().cpu().view(SCALE_DTYPE).float() if bits.numel() else 0
    if largest == 0 and (codes & _MAGNITUDES).any():
        raise ValueError(f"{key} is all zeros, and the layer's codes are not")

    key = f"{name}.{layout.global_scale}"
    if global_scale.dtype not in checks.FLOATS:
        raise ValueError(f"{key} has dtype {global_scale.dtype}, expected torch.float32")
    stored = global_scale.float()
    multiplier = stored.reciprocal() if layout.divides else stored
    if not (stored.isfinite() & multiplier.isfinite() & (stored != 0)).all():
        raise ValueError(f"{key} holds a NaN or an infinity, or a zero, in float32")
    if (stored < 0).any():
        raise ValueError(f"{key} holds a negative scale")
    if not (multiplier * largest).isfinite().all():
        raise ValueError(f"{key} makes the weights overflow float32")


def _fp8_group(block: tuple[int, int] | None, layers: list[str]) -> dict[str, Any]:
    grouping = {"strategy": "channel"} if block is None else {"strategy": "block", "block_structure": list(block)}
    weights = _FP8_WEIGHTS | {"dynamic": False} | grouping
    return {"targets": layers, "weights": weights, "input_activations": None, "format": _FP8_FORMAT}


def describe(
    dense_layers: list[str], transform_config: dict[str, Any] | None, fp8_layers: Mapping[Any, list[str]]
) -> dict[str, Any]:
    """Return the `quantization_config` of a compressed-tensors checkpoint. `fp8_layers` are keyed by their block."""
    weights = _WEIGHTS | {"dynamic": False, "scale_dtype": "torch.float8_e4m3fn"}
    groups = [{"targets": ["Linear"], "weights": weights, "input_activations": None, "format": _FORMAT}]
    groups += starmap(_fp8_group, fp8_layers.items())  # a layer's name takes precedence over its class
    return {
        "quant_method": "compressed-tensors",
        "format": _MIXED_FORMAT if fp8_layers else _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": dense_layers,
    } | ({"transform_config": transform_config} if transform_config else {})


def _require(name: str, weights: dict[str, Any], wanted: Mapping[str, Any]) -> None:
    for key, expected in wanted.items():
        if (found := weights.get(key, expected)) != expected:
            raise ValueError(f"the weights of {name} have {key} {found!r}, expected {expected!r}")


def _read_compressed_tensors(scheme: dict[str, Any]) -> Scheme:
    blocks, has_nvfp4 = set(), False
    for name, group in scheme["config_groups"].items():
        if isinstance(group, list):  # a preset's targets
            if name not in _PRESETS + _FP8_PRESETS:
                raise ValueError(f"the scheme {name} is not NVFP4")
            fp8_weights = _FP8_WEIGHTS | {"block_structure": [_FP8_BLOCK, _FP8_BLOCK]}
            group = {"weights": _WEIGHTS if name in _PRESETS else fp8_weights}
        if (weights := group.get("weights")) is None:  # activations or the attention cache, which stay as they are
            continue
        if (weights.get("num_bits"), weights.get("type")) == (8, "float"):
            _require(name, weights, _FP8_WEIGHTS)
            if (found := weights.get("strategy") or "tensor") not in _FP8_STRATEGIES:
                raise ValueError(
                    f"the FP8 weights of {name} have the strategy {found!r}, expected one of {_FP8_STRATEGIES}"
                )
            if sizes := weights.get("block_structure"):
                rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
                blocks.add((checks.integer("a block's size", rows, 1), checks.integer("a block's size", columns, 1)))
            continue
        if (found := group.get("format") or scheme.get("format")) not in (_FORMAT, _MIXED_FORMAT):
            raise ValueError(f"{name} has the format {found!r}, expected {_FORMAT!r}")
        _require(name, weights, _WEIGHTS)
        has_nvfp4 = True
    if not has_nvfp4:
        raise ValueError(f"the scheme {', '.join(scheme['config_groups'])} is not NVFP4, and has no layer that is")
    if (found := (scheme.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"the sparsity format {found!r} is not supported")
    return Scheme(COMPRESSED_TENSORS, transforms.read_rules(scheme.get("transform_config")), blocks)


def _read_modelopt(scheme: dict[str, Any], folder: Path) -> Scheme:
    scheme, allowed, blocks = scheme.get("quantization", scheme), _ALGORITHMS, set()
    layers = [scheme]
    if str(scheme.get("quant_algo")).upper() == "MIXED_PRECISION":
        for other in (MODELOPT_CONFIG, _MODELOPT_LAYERS):
            if "quantized_layers" not in scheme and (folder / other).exists():
                scheme = (listing := read_json(folder / other)).get("quantization", listing)
        layers, allowed = list(scheme["quantized_layers"].values()), _ALGORITHMS + _FP8_ALGORITHMS
    for layer in layers:
        algorithm, size = str(layer.get("quant_algo")).upper(), layer.get("group_size")
        if algorithm not in allowed:
            raise ValueError(
                f"the ModelOpt algorithm {layer.get('quant_algo')!r} is not supported, only "
                f"{', '.join(_ALGORITHMS)}, and FP8 beside those"
            )
        if algorithm == "FP8_PB_WO":
            blocks.add((checks.integer("the group_size", size or _FP8_BLOCK, 1),) * 2)
        elif algorithm in _ALGORITHMS and size not in (None, BLOCK):
            raise ValueError(f"the group_size is {size!r}, expected {BLOCK}")
    return Scheme(MODELOPT, [], blocks)


def _method(scheme: Any) -> Any:
    """Some of ModelOpt's releases name no method."""
    if not isinstance(scheme, dict):
        return None
    method = scheme.get("quant_method") or ("modelopt" if {"quant_algo", "quantization"} & scheme.keys() else None)
    return "modelopt" if str(method).lower().startswith("modelopt") else method


def find(folder: Path) -> tuple[Path, Any]:
    """Return the file that holds a checkpoint's scheme, and the scheme, which is None if it is not quantised."""
    config = read_json(folder / CONFIG)
    parts = [config, *(part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict))]
    scheme = next((part[key] for part in parts for key in SCHEME_KEYS if part.get(key)), None)
    # ModelOpt has left in place the scheme of a model that was FP8 before.
    if _method(scheme) not in ("compressed-tensors", "modelopt") and (folder / MODELOPT_CONFIG).exists():
        return folder / MODELOPT_CONFIG, {"quant_method": "modelopt"} | read_json(folder / MODELOPT_CONFIG)
    return folder / CONFIG, scheme


def forget(config: Any) -> None:
    """Remove the scheme from a transformers config, and from those of its parts."""
    for key in SCHEME_KEYS:
        vars(config).pop(key, None)
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            forget(part)


def read(folder: Path) -> Scheme:
    """Check that a checkpoint's scheme is NVFP4, with or without layers in FP8.

    Which layers are quantised is not taken from the lists of targets and exclusions: the tensors show it.
    """
    path, scheme = find(folder)
    if not scheme:
        raise ValueError(f"{path} has no quantization_config; to quantise a model, use quantize_model")
    try:
        if _method(scheme) == "compressed-tensors":
            return _read_compressed_tensors(scheme)
        if _method(scheme) == "modelopt":
            return _read_modelopt(scheme, folder)
        raise ValueError(
            f"the quant_method is {scheme.get('quant_method')!r}, expected 'compressed-tensors' or 'modelopt'"
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} has a damaged quantisation scheme: {error!r}") from None
