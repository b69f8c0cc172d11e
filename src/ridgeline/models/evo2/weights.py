"""Fill a network: from Arc's tensors, from its own, or at random."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ridgeline.models.evo2 import compression, fp8
from ridgeline.models.evo2.config import Config
from ridgeline.models.evo2.model import Network
from ridgeline.models.evo2.placement import FLOAT32, Placement
from ridgeline.runtime import e4m3

# Where Arc's name differs, and the axis of size 1 that its tensor has.
_ARC_FILTERS = {
    "filter.short_weight": ("filter.short_filter_weight", 1),
    "filter.taps": ("filter.h", 1),
    "filter.log_poles": ("filter.log_poles", 2),
    "filter.skip": ("filter.D", None),
}
_ARC_UNUSED = ("unembed.weight", "._extra_state", ".filter.t")
_SAMPLED_VALUES = 1021  # of each tensor. A prime, so that they do not all lie in a few columns.
_RANDOM_INPUT_RANGE = 8  # of a normalised activation


def _empty_state(config: Config, weights: str | None) -> dict[str, Tensor]:
    with torch.device("meta"):
        model = Network(config)
    if weights is not None:
        compression.replace_layers(model, weights)
    return model.state_dict()


def shapes(config: Config, weights: str | None = None) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in _empty_state(config, weights).items()}


def sample(tensor: Tensor) -> Tensor:
    """Return the values that a model's fingerprint hashes. Stored files hold fingerprints, so these may not change."""
    return tensor.flatten()[:: max(tensor.numel() // _SAMPLED_VALUES, 1)]


def require_shapes(found: Mapping[str, Any], expected: Mapping[str, tuple[int, ...]], source: object) -> None:
    if missing := expected.keys() - found.keys():
        raise ValueError(f"{source} lacks {min(missing)}, which the configuration needs")
    if extra := found.keys() - expected.keys():
        raise ValueError(f"{source} holds {min(extra)}, for which the configuration has no place")
    for name, shape in expected.items():
        if getattr(found[name], "shape", None) != shape:
            has = tuple(found[name].shape) if isinstance(found[name], Tensor) else type(found[name]).__name__
            raise ValueError(f"{name} in {source} is {has}, where the configuration needs {tuple(shape)}")


def _require_finite(name: str, tensor: Tensor, source: object) -> Tensor:
    is_sound = tensor < math.inf if name.endswith("log_poles") else tensor.isfinite()
    if name.endswith(".scales"):  # NVFP4's are E4M3 bytes
        is_sound &= tensor > 0 if tensor.is_floating_point() else tensor < e4m3.NAN_BYTE
    if not is_sound.all():
        raise ValueError(f"{name} in {source} holds a NaN, an infinity or a scale that is not positive")
    return tensor


def _with_fp8(
    dense: Callable[[str], Tensor], scales: Callable[[int], Tensor], config: Config, place: Placement
) -> dict[str, Tensor]:
    """Return a whole state, given each dense tensor by its name, and each Hyena block's two FP8 scales."""
    state: dict[str, Tensor] = {}
    for name in shapes(replace(config, fp8=False)):
        if config.fp8 and name.endswith(".projections.weight"):
            index, weight, module = (
                int(name.split(".")[1]),
                dense(name).to(place.device_of(name, config)),
                name.removesuffix(".weight"),
            )
            own = scales(index).to(weight.device)
            if index == 0:
                inputs = state["embedding_layer.weight"], state["blocks.0.pre_norm.scale"]
                state[f"{module}.table"] = fp8.token_table(*inputs, config.eps, weight, own).to(place.dtype)
            else:
                state |= {f"{module}.codes": fp8.to_e4m3(weight, own[1]).view(torch.uint8), f"{module}.scales": own}
        else:
            state |= place.held(name, dense(name).to(place.device_of(name, config)))
    return state


def _arc_name(name: str) -> tuple[str, int | None]:
    for own, (theirs, axis) in _ARC_FILTERS.items():
        if name.endswith(own):
            return name.removesuffix(own) + theirs, axis
    return name, None


def arc_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    found = {}
    for name, shape in shapes(replace(config, fp8=False)).items():
        theirs, axis = _arc_name(name)
        found[theirs] = tuple(shape) if axis is None else (*shape[:axis], 1, *shape[axis:])
    return found


def _has_current_step_last(name: str, config: Config) -> bool:
    return name.endswith("filter.taps") and config.layers[int(name.split(".")[1])] == "short"


def in_vortex_layout(state: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Return the tensors as vortex holds them in memory, where `Wqkv`'s rows are in Ridgeline's order."""
    found = {}
    for name, own in state.items():
        (theirs, axis), tensor = _arc_name(name), own.flip(1) if _has_current_step_last(name, config) else own
        found[theirs] = tensor if axis is None else tensor.unsqueeze(axis)
    return found


def _stored_scales(stored: Mapping[str, Any], index: int, source: object) -> Tensor:
    """Transformer Engine's state is a further `torch.save`, whose first two scales are the input's and the weight's."""
    name = f"blocks.{index}.projections._extra_state"
    try:
        blob = stored[name]
        content = io.BytesIO(bytes(blob.tolist()) if isinstance(blob, Tensor) else blob.getvalue())
        scales = torch.load(content, map_location="cpu", weights_only=True)["scale_fwd"][[0, 1]].float()
    except (AttributeError, EOFError, LookupError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
        raise ValueError(f"this model needs its FP8 scales, and {name} in {source} is missing or unreadable") from error
    return _require_finite(f"{name}.scales", scales, source)


def from_arc(stored: Mapping[str, Any], config: Config, place: Placement, source: object) -> dict[str, Tensor]:
    used = {name: value for name, value in stored.items() if not name.endswith(_ARC_UNUSED)}
    require_shapes(used, arc_shapes(config), source)

    def dense(name: str) -> Tensor:
        (theirs, axis), device = _arc_name(name), place.device_of(name, config)
        # vortex rounds whatever else is stored in float32, and the reference numbers come from that.
        tensor = (
            used[theirs].detach().to(device, torch.float32 if name.endswith(FLOAT32) else torch.bfloat16, copy=True)
        )
        tensor = _require_finite(theirs, tensor if axis is None else tensor.squeeze(axis), source)
        if name.endswith("Wqkv.weight"):  # stored as (head, q k v, dim)
            return tensor.unflatten(0, (config.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        return tensor.flip(1) if _has_current_step_last(name, config) else tensor.contiguous()

    return _with_fp8(dense, lambda index: _stored_scales(stored, index, source), config, place)


def from_own(
    stored: Mapping[str, Tensor], config: Config, weights: str | None, place: Placement, source: object
) -> dict[str, Tensor]:
    """`weights` is how they are stored. If that is dense, they may be converted."""
    empty, state = _empty_state(config, weights), dict[str, Tensor]()
    require_shapes(stored, {name: tensor.shape for name, tensor in empty.items()}, source)
    for name, x in stored.items():
        is_coded = name.endswith((".codes", ".scales", ".global_scale"))
        if is_coded and x.dtype != empty[name].dtype and not name.endswith(FLOAT32):
            raise ValueError(f"{name} in {source} has dtype {x.dtype}, expected {empty[name].dtype}")
        dtype = empty[name].dtype if is_coded else place.dtype_of(name)
        tensor = _require_finite(name, x.to(place.device_of(name, config), dtype, copy=True), source)
        state |= {name: tensor} if is_coded else place.held(name, tensor)
    return state


def random(config: Config, seed: int, place: Placement) -> dict[str, Tensor]:
    """Return weights under which activations stay near 1 at any length."""
    device = place.devices[0]
    generator, sizes = torch.Generator(device).manual_seed(seed), shapes(replace(config, fp8=False))
    rates: dict[str, Tensor] = {}

    def rates_of(name: str) -> Tensor:
        if (module := name.rpartition(".")[0]) not in rates:
            draws = torch.empty(sizes[name], device=device).uniform_(math.log(1e-6), math.log(30), generator=generator)
            rates[module] = draws.exp()
        return rates[module]

    def dense(name: str) -> Tensor:
        shape = sizes[name]
        if name.endswith("inv_freq"):
            return config.rotary_base ** (-torch.arange(shape[0], device=device) / shape[0])
        if name.endswith("log_poles"):
            return -rates_of(name)
        if name.endswith(("pre_norm.scale", "post_norm.scale")):
            return torch.ones(shape, device=device)
        values = torch.randn(shape, device=device, generator=generator)
        if name.endswith("residues"):
            values *= -(-rates_of(name)).expm1()
        return values if name == "embedding_layer.weight" else values.mul_(shape[-1] ** -0.5)

    scales = fp8.LARGEST / _RANDOM_INPUT_RANGE * torch.tensor([1, config.width**0.5])
    return _with_fp8(dense, lambda _: scales.clone(), config, place)
