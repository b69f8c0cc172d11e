"""transformers' mixers, and Mamba-1's pass. Modules are known by name, so transformers is never imported."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn

from ridgeline.integrations import mamba2, packed, versions
from ridgeline.integrations.caches import LayerCache
from ridgeline.integrations.decisions import PatchDecision, known_base, own_class_name
from ridgeline.nn.mamba import conv_filter, masked, scan_arguments
from ridgeline.nn.recomputing import recomputed
from ridgeline.ops.mamba import api, checks, operations

_MIXERS = (
    "transformers.models.mamba.modeling_mamba.MambaMixer",
    "transformers.models.falcon_mamba.modeling_falcon_mamba.FalconMambaMixer",
    "transformers.models.jamba.modeling_jamba.JambaMambaMixer",
    *mamba2.MIXERS,
)
# transformers hands a mixer's other keywords to causal-conv1d, for which only these and `seq_idx` mean anything.
_CONV_KEYWORDS = ("initial_states", "return_final_states", "final_states_out")
_NORMS = ("dt_layernorm", "b_layernorm", "c_layernorm")
SILU = ("silu", "swish")


def inspect(module: nn.Module) -> PatchDecision | None:
    if own_class_name(module) == "transformers.models.jamba.modeling_jamba.JambaAttention":
        return "attention: Ridgeline has no kernel for it", None
    if not is_mixer(module):
        return None
    if reason := _obstacle(module):
        return f"{type(module).__name__}: {reason}", None
    return f"{'Mamba-2' if is_mamba2(module) else 'Mamba'} mixer, {module.ssm_state_size} states", mixer_forward


def is_mixer(module: nn.Module) -> bool:
    return known_base(module, _MIXERS)


def is_mamba2(mixer: nn.Module) -> bool:
    return "dt_proj" not in mixer._modules


def _obstacle(mixer: Any) -> str | None:
    if reason := versions.why_too_old(sys.modules["transformers"]):
        return f"it {reason}"
    if own_class_name(mixer) not in _MIXERS:
        return "a subclass may compute something else"
    if not isinstance(mixer.conv1d, nn.Conv1d):
        return f"its conv1d is a {type(mixer.conv1d).__name__}, whose weight may not be all that it applies"
    if is_mamba2(mixer) and mixer.activation not in SILU:
        return f"its activation is {mixer.activation}, not SiLU"
    return None


def mixer_forward(
    mixer: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Any = None,
    cache_params: Any = None,
    **keywords: Any,
) -> Tensor:
    cache = cache_params if cache is None else cache
    mask = keywords.get(packed.KEYWORD, attention_mask)
    if keywords:
        mask = _with_keywords(keywords, hidden_states, mask, cache is not None)
    # Hugging Face's accelerate brings offloaded weights in when a layer is called, and these are only read.
    read = (mixer.conv1d,) if is_mamba2(mixer) else (mixer.conv1d, mixer.dt_proj)
    hooked, length = [layer for layer in read if hasattr(layer, "_hf_hook")], hidden_states.shape[1]
    for layer in hooked:
        layer._hf_hook.pre_forward(layer)
    if isinstance(mask, packed.Boundaries):
        mix_packed = mamba2.mix_packed if is_mamba2(mixer) else _mix_packed
        output = mix_packed(mixer, hidden_states, mask.cu_seqlens.to(hidden_states.device))
    else:
        mask = None if mask is None else mask[:, mask.shape[1] - length :]  # generation may pass the whole text's
        mix = mamba2.mix if is_mamba2(mixer) else _mix
        output = mix(mixer, hidden_states, None if cache is None else LayerCache(cache, mixer.layer_idx, length), mask)
    for layer in hooked:
        layer._hf_hook.post_forward(layer, ())
    return output


def _with_keywords(keywords: dict[str, Any], hidden_states: Tensor, mask: Any, has_cache: bool) -> Any:
    """Return the mask, or the boundaries if the keywords of a direct call describe a packed batch."""
    for name in _CONV_KEYWORDS:
        if keywords.get(name) is not None and keywords[name] is not False:
            raise TypeError(f"an accelerated mixer does not take {name}; its states are in the cache")
    if isinstance(mask, packed.Boundaries):
        return mask
    boundaries = packed.find(keywords, hidden_states, mask, has_cache)
    if boundaries is not None and has_cache:
        raise ValueError(packed.NO_CACHE)
    return mask if boundaries is None else boundaries


def inner_norms(mixer: Any) -> list[Any]:
    return [getattr(mixer, name) for name in _NORMS if name in mixer._modules]


def _without_cache(mixer: Any, hidden_states: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    activation = "silu" if mixer.activation in SILU else None

    def run(mixer: Any, projected: Tensor) -> Tensor:
        # Masked after the projection too, whose bias or adapter would otherwise reach the first real tokens.
        x, z = projected.chunk(2, -1)
        x = api.causal_conv1d(masked(x, mask).mT, *conv_filter(mixer), activation, cu_seqlens=cu_seqlens).mT
        arguments = scan_arguments(mixer, masked(x if activation else mixer.act(x), mask), z, inner_norms(mixer))
        return mixer.out_proj(api.selective_scan(*arguments, cu_seqlens=cu_seqlens).mT)

    return recomputed(run, mixer, mixer.in_proj(masked(hidden_states, mask)))


def _mix_packed(mixer: Any, hidden_states: Tensor, cu_seqlens: Tensor) -> Tensor:
    return _without_cache(mixer, hidden_states.flatten(0, 1)[None], None, cu_seqlens).reshape(hidden_states.shape)


def _mix(mixer: Any, hidden_states: Tensor, cache: LayerCache | None, mask: Tensor | None) -> Tensor:
    if cache is None:
        return _without_cache(mixer, hidden_states, mask, None)
    x, z = mixer.in_proj(masked(hidden_states, mask)).chunk(2, -1)
    activation = "silu" if mixer.activation in SILU else None
    x = cache.convolve(mixer.conv1d, masked(x, mask), activation)
    x = masked(x if activation else mixer.act(x), mask)
    arguments = scan_arguments(mixer, x, z, inner_norms(mixer), cache.is_in_place)
    if cache.is_in_place:
        call = api.scan_call(*arguments, cache.layer.recurrent_states[0], True)
        return mixer.out_proj(operations.scan_step(call, checks.scan_step_in_any_precision)[:, None])

    def scan(steps: slice, state: Tensor | None, _: bool) -> Any:
        part: list[Any] = [a[..., steps] if isinstance(a, Tensor) and a.dim() == 3 else a for a in arguments]
        return api.selective_scan(*part, initial_state=state, return_final_state=True)

    return mixer.out_proj(cache.scan(scan, time_axis=2).mT)
