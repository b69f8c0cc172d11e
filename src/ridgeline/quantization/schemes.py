"""How compressed-tensors and ModelOpt describe NVFP4 checkpoints."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.io.checkpoints import CONFIG, MODELOPT_CONFIG, read_json
from ridgeline.ops.nvfp4.calls import BLOCK, NAN_SCALE_BYTE, SCALE_DTYPE
from ridgeline.quantization import transforms
from ridgeline.runtime import checks

SCHEME_KEYS = ("quantization_config", "compression_config")
_FORMAT = "nvfp4-pack-quantized"
_MINUS_ZERO = 0x80  # in E4M3
_MAGNITUDES = 0x77  # a byte's two codes without their signs
_PRESETS = ("NVFP4", "NVFP4A16")
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
_WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": BLOCK, "symmetric": True}


class Layout(NamedTuple):
    """The names of a quantised layer's tensors."""

    codes: str
    scales: str
    global_scale: str
    divides: bool  # by the global scale


COMPRESSED_TENSORS = Layout("weight_packed", "weight_scale", "weight_global_scale", divides=True)
MODELOPT = Layout("weight", "weight_scale", "weight_scale_2", divides=False)


def check_scales(name: str, layout: Layout, codes: Tensor, scales: Tensor, global_scale: Tensor) -> None:
    """Refuse a layer's stored scales if no quantiser could have meant them."""
    key, bits = f"{name}.{layout.scales}", scales.view(torch.uint8)
    if (bits & NAN_SCALE_BYTE == NAN_SCALE_BYTE).any():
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


def describe(dense_layers: list[str], transform_config: dict[str, Any] | None) -> dict[str, Any]:
    """Return the `quantization_config` of a compressed-tensors checkpoint."""
    weights = _WEIGHTS | {"dynamic": False, "scale_dtype": "torch.float8_e4m3fn"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": _FORMAT}
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": dense_layers,
    } | ({"transform_config": transform_config} if transform_config else {})


def _check_compressed_tensors(scheme: dict[str, Any]) -> None:
    for name, group in scheme["config_groups"].items():
        if isinstance(group, list):  # a preset's targets
            if name not in _PRESETS:
                raise ValueError(f"the scheme {name} is not NVFP4")
            group = {"weights": _WEIGHTS}
        if group.get("weights") is None:  # activations or the attention cache, which stay in full precision
            continue
        if (found := group.get("format") or scheme.get("format")) != _FORMAT:
            raise ValueError(f"{name} has the format {found!r}, expected {_FORMAT!r}")
        for key, expected in _WEIGHTS.items():
            if (found := group["weights"].get(key, expected)) != expected:
                raise ValueError(f"the weights of {name} have {key} {found!r}, expected {expected!r}")
    if (found := (scheme.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"the sparsity format {found!r} is not supported")


def _check_modelopt(scheme: dict[str, Any]) -> None:
    scheme = scheme.get("quantization", scheme)
    if (found := scheme.get("quant_algo")) not in _ALGORITHMS:
        raise ValueError(f"the ModelOpt algorithm {found!r} is not supported, only {' and '.join(_ALGORITHMS)}")
    if (found := scheme.get("group_size", BLOCK)) != BLOCK:
        raise ValueError(f"the group_size is {found!r}, expected {BLOCK}")


def find(folder: Path) -> tuple[Path, Any]:
    """Return the file that holds a checkpoint's scheme, and the scheme, which is None if it is not quantised."""
    config = read_json(folder / CONFIG)
    scheme = next(filter(None, map(config.get, SCHEME_KEYS)), None)
    if scheme is None and (folder / MODELOPT_CONFIG).exists():
        return folder / MODELOPT_CONFIG, {"quant_method": "modelopt"} | read_json(folder / MODELOPT_CONFIG)
    return folder / CONFIG, scheme


def read(folder: Path) -> tuple[Layout, list[transforms.Rule]]:
    """Check that a checkpoint's scheme is NVFP4, and return its layout and its run-time rotations.

    Which layers are quantised is not taken from the lists of targets and exclusions: the tensors show it.
    """
    path, scheme = find(folder)
    if not scheme:
        raise ValueError(f"{path} has no quantization_config; to quantise a model, use quantize_model")
    try:
        method = scheme.get("quant_method")
        if method == "compressed-tensors":
            _check_compressed_tensors(scheme)
            return COMPRESSED_TENSORS, transforms.read_rules(scheme.get("transform_config"))
        if method in ("modelopt", "modelopt_fp4"):
            _check_modelopt(scheme)
            return MODELOPT, []
        raise ValueError(f"the quant_method is {method!r}, expected 'compressed-tensors' or 'modelopt'")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} has a damaged quantisation scheme: {error!r}") from None
