"""The released models' dimensions, and the reading of evo2's YAML files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ridgeline.io.extras import require
from ridgeline.runtime.checks import integer

VOCABULARY = 512
SHORT_TAPS, MEDIUM_TAPS = 7, 128
_KINDS = {"hcs": "short", "hcm": "medium", "hcl": "long", "attn": "attention"}
_CYCLE, _CYCLE_RESTART = ("short", "medium", "long", "attention", "short", "medium", "long"), 32
# Options of vortex that change the maths: every Evo 2's value, and the one that vortex takes without the key.
_FIXED = {
    "vocab_size": (VOCABULARY, None),
    "short_filter_length": (3, None),
    "hcs_filter_length": (SHORT_TAPS, None),
    "hcm_filter_length": (MEDIUM_TAPS, None),
    "interleave": (True, False),
    "column_split": (True, True),
    "column_split_hyena": (False, True),
    "hyena_flip_x1x2": (False, False),
    "evo2_style_activations": (True, False),
    "mlp_activation": ("gelu", "gelu"),
    "tie_embeddings": (True, False),
    "final_norm": (True, True),
    "short_filter_bias": (False, False),
    "qkv_proj_bias": (False, True),
    "mha_out_proj_bias": (True, True),
    "hyena_out_proj_bias": (True, False),
    "proj_groups": (1, 1),
    "use_flash_rmsnorm": (False, False),
    "long_fir_threshold": (None, None),
}


@dataclass(frozen=True)
class Config:
    width: int
    layers: tuple[str, ...]  # each block's kind
    heads: int
    mlp_width: int
    short_groups: int
    medium_groups: int
    context: int  # the most bases that it was trained on
    position_divisor: float = 1
    rotary_base: float = 1e4  # only of random weights, since checkpoints store the frequencies
    fp8: bool = False  # it was trained with FP8 input projections, and is wrong without them
    modes: int = 16
    eps: float = 1e-6

    def __post_init__(self) -> None:
        for name in ("width", "heads", "mlp_width", "short_groups", "medium_groups", "context", "modes"):
            integer(name, getattr(self, name), 1)
        if self.width % (2 * self.heads):
            raise ValueError(f"the width is {self.width}, expected {self.heads} heads of an even size")
        if not self.layers or not set(self.layers) <= set(_CYCLE):
            raise ValueError(f"the layers are {self.layers}, expected one or more of {', '.join(_KINDS.values())}")
        if not self.position_divisor > 0:
            raise ValueError(f"the position divisor is {self.position_divisor}, expected a positive number")


def _sized(width: int, layers: int, mlp_width: int, groups: int, context: int, **rest: Any) -> Config:
    kinds = tuple(_CYCLE[layer % _CYCLE_RESTART % len(_CYCLE)] for layer in range(layers))
    return Config(width, kinds, max(width // 128, 2), mlp_width, groups, groups, context, **rest)


RELEASED = {
    "evo2_1b_base": _sized(1920, 25, 5120, 128, 2**13, fp8=True),
    "evo2_7b_base": _sized(4096, 32, 11008, 256, 2**13),
    "evo2_7b_microviridae": _sized(4096, 32, 11008, 256, 2**13),
    "evo2_7b_262k": _sized(4096, 32, 11008, 256, 2**18, position_divisor=32),
    "evo2_7b": _sized(4096, 32, 11264, 256, 2**20, position_divisor=128),
    "evo2_20b": _sized(8192, 24, 22528, 512, 2**20, position_divisor=128, rotary_base=1e6, fp8=True),
    "evo2_40b_base": _sized(8192, 50, 21888, 512, 2**13, rotary_base=1e6, fp8=True),
    "evo2_40b": _sized(8192, 50, 22528, 512, 2**20, position_divisor=128, rotary_base=1e6, fp8=True),
}
_SIZES = {"tiny": _sized(64, 7, 176, 4, 2**20, position_divisor=128), "1b": RELEASED["evo2_1b_base"]}
_SIZES |= {size: RELEASED[f"evo2_{size}"] for size in ("7b", "20b", "40b")}


def _layers(keys: Mapping[str, Any]) -> tuple[str, ...]:
    listed = sorted((index, kind) for key, kind in _KINDS.items() for index in keys.get(f"{key}_layer_idxs") or ())
    if [index for index, _ in listed] != list(range(keys["num_layers"])):
        raise ValueError(f"the *_layer_idxs do not name each of the {keys['num_layers']} layers once")
    return tuple(kind for _, kind in listed)


def _from_keys(keys: Mapping[str, Any]) -> Config:
    for key, (wanted, default) in _FIXED.items():
        if keys.get(key, default) != wanted:
            raise ValueError(f"the configuration's {key} is {keys.get(key, 'missing')}, expected Evo 2's {wanted}")
    is_interpolated = keys.get("use_interpolated_rotary_pos_emb", False)
    try:
        return Config(
            keys["hidden_size"],
            _layers(keys),
            keys["num_attention_heads"],
            keys["inner_mlp_size"],
            keys["hcs_filter_groups"],
            keys["hcm_filter_groups"],
            keys["max_seqlen"],
            float(keys.get("rotary_emb_scaling_factor", 1)) if is_interpolated else 1,
            float(keys.get("rotary_emb_base", 1e6)),
            bool(keys.get("use_fp8_input_projections", False)),
            keys["state_size"],
            float(keys["eps"]),
        )
    except KeyError as error:
        raise ValueError(f"the configuration has no {error.args[0]}") from None


def vortex_keys(config: Config) -> dict[str, Any]:
    """Return what `read` takes to be this configuration, and vortex too."""
    layers = {
        f"{key}_layer_idxs": [i for i, own in enumerate(config.layers) if own == kind] for key, kind in _KINDS.items()
    }
    return (
        {key: wanted for key, (wanted, _) in _FIXED.items() if wanted is not None}
        | layers
        | {
            "hidden_size": config.width,
            "num_filters": config.width,
            "num_layers": len(config.layers),
            "num_attention_heads": config.heads,
            "inner_mlp_size": config.mlp_width,
            "hcs_filter_groups": config.short_groups,
            "hcm_filter_groups": config.medium_groups,
            "max_seqlen": config.context,
            "use_interpolated_rotary_pos_emb": True,
            "rotary_emb_scaling_factor": config.position_divisor,
            "rotary_emb_base": config.rotary_base,
            "use_fp8_input_projections": config.fp8,
            "state_size": config.modes,
            "eps": config.eps,
            "model_parallel_size": 1,
            "use_flashfft": False,
        }
    )


def _corrected(config: Config) -> Config:
    """Arc's files ask for FP8 in the 7Bs, which do not need it, and give 7b_base four times its real context."""
    for released in RELEASED.values():
        if replace(config, fp8=released.fp8, context=released.context, rotary_base=released.rotary_base) == released:
            if released.fp8 and not config.fp8:
                warnings.warn("FP8 is off in this configuration, and Arc's weights of this size need it", stacklevel=4)
            return replace(config, fp8=config.fp8 and released.fp8, context=min(config.context, released.context))
    return config


def _read_yaml(path: Path) -> Any:
    yaml = require("yaml", "evo2")
    try:
        return yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {error}") from None


def read(source: str | os.PathLike[str] | Mapping[str, Any]) -> Config:
    """Take a released name, a size such as "7b", one of evo2's YAML files, or a mapping of its keys."""
    named = RELEASED | _SIZES
    if isinstance(source, str) and source in named:
        return named[source]
    if not isinstance(source, Mapping) and not Path(source).expanduser().is_file():
        raise FileNotFoundError(f"{source} is neither a configuration's file nor one of {', '.join(named)}")
    keys = source if isinstance(source, Mapping) else _read_yaml(Path(source).expanduser())
    if not isinstance(keys, Mapping):
        raise ValueError(f"{source} holds a {type(keys).__name__}, expected the keys of an evo2 configuration")
    return _corrected(_from_keys(keys))
