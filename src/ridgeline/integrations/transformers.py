"""transformers' Mamba, FalconMamba and Jamba mixers. Modules are known by name, so transformers is never imported."""

from __future__ import annotations

import sys
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ridgeline.integrations import packed, versions
from ridgeline.integrations.decisions import PatchDecision, known_base, own_class_name
from ridgeline.nn.mamba import conv_filter, scan_arguments
from ridgeline.ops.mamba import api, checks, operations

_MIXERS = (
    "transformers.models.mamba.modeling_mamba.MambaMixer",
    "transformers.models.falcon_mamba.modeling_falcon_mamba.FalconMambaMixer",
    "transformers.models.jamba.modeling_jamba.JambaMambaMixer",
)
_WITHOUT_KERNELS = {
    "transformers.models.jamba.modeling_jamba.JambaAttention": "attention: Ridgeline has no kernel for it",
    "transformers.models.mamba2.modeling_mamba2.Mamba2Mixer": "Mamba-2: Ridgeline has no kernel for it",
}
# transformers hands a mixer's other keywords to causal-conv1d, for which only these and `seq_idx` mean anything.
_CONV_KEYWORDS = ("initial_states", "return_final_states", "final_states_out")
_NORMS = ("dt_layernorm", "b_layernorm", "c_layernorm")
SILU = ("silu", "swish")


def inspect(module: nn.Module) -> PatchDecision | None:
    if reason := _WITHOUT_KERNELS.get(own_class_name(module)):
        return reason, None
    if not is_mixer(module):
        return None
    if reason := _obstacle(module):
        return f"{type(module).__name__}: {reason}", None
    return f"Mamba mixer, {module.ssm_state_size} states", mixer_forward


def is_mixer(module: nn.Module) -> bool:
    return known_base(module, _MIXERS)


def _obstacle(mixer: Any) -> str | None:
    if reason := versions.why_too_old(sys.modules["transformers"]):
        return f"it {reason}"
    if own_class_name(mixer) not in _MIXERS:
        return "a subclass may compute something else"
    if not isinstance(mixer.conv1d, nn.Conv1d):
        return f"its conv1d is a {type(mixer.conv1d).__name__}, whose weight may not be all that it applies"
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
    if keywords:
        attention_mask = _with_keywords(keywords, hidden_states, attention_mask, cache is not None)
    # Hugging Face's accelerate brings offloaded weights in when a layer is called, and these two are only read.
    hooked = [layer for layer in (mixer.conv1d, mixer.dt_proj) if hasattr(layer, "_hf_hook")]
    for layer in hooked:
        layer._hf_hook.pre_forward(layer)
    if isinstance(attention_mask, packed.Boundaries):
        output = _mix_packed(mixer, hidden_states, attention_mask.cu_seqlens.to(hidden_states.device))
    else:
        output = _mix(mixer, hidden_states, cache, attention_mask)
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


def _mix_packed(mixer: Any, hidden_states: Tensor, cu_seqlens: Tensor) -> Tensor:
    x, z = mixer.in_proj(hidden_states.flatten(0, 1)[None]).chunk(2, -1)
    activation = "silu" if mixer.activation in SILU else None
    x = api.causal_conv1d(x.mT, *conv_filter(mixer), activation, cu_seqlens=cu_seqlens).mT
    arguments = scan_arguments(mixer, x if activation else mixer.act(x), z, inner_norms(mixer))
    y = api.selective_scan(*arguments, cu_seqlens=cu_seqlens)
    return mixer.out_proj(y.mT).reshape(hidden_states.shape)


def _mix(mixer: Any, hidden_states: Tensor, cache: Any, mask: Tensor | None) -> Tensor:
    length = hidden_states.shape[1]
    layer = cache.layers[mixer.layer_idx] if cache is not None and cache.has_previous_state(mixer.layer_idx) else None
    in_place = layer is not None and length == 1 and not layer.record_past
    if mask is not None:  # generation may pass the mask of the whole text
        mask = mask[:, mask.shape[1] - length :, None]

    def masked(x: Tensor) -> Tensor:
        return x if mask is None else x * mask.to(x.dtype)

    # Masked after the projection too, whose bias or adapter would otherwise reach the first real tokens.
    x, z = mixer.in_proj(masked(hidden_states)).chunk(2, -1)
    x = masked(x)
    activation = "silu" if mixer.activation in SILU else None
    x = _conv_step(mixer, x, activation, cache) if in_place else _conv(mixer, x.mT, activation, cache, layer).mT
    arguments = scan_arguments(mixer, masked(x if activation else mixer.act(x)), z, inner_norms(mixer), in_place)
    if layer is not None and in_place:
        call = api.scan_call(*arguments, layer.recurrent_states[0], True)
        return mixer.out_proj(operations.scan_step(call, checks.scan_step_in_any_precision)[:, None])
    return mixer.out_proj(_scan(mixer, arguments, cache, layer).mT)


def _conv_step(mixer: Any, x: Tensor, activation: str | None, cache: Any) -> Tensor:
    state = cache.layers[mixer.layer_idx].conv_states[0]
    y = api.causal_conv1d_step(x[:, 0], *conv_filter(mixer), activation, state=state)[:, None]
    if hasattr(cache, "increase_count"):
        cache.increase_count(mixer.layer_idx, 0)
    return y


def _conv(mixer: Any, x: Tensor, activation: str | None, cache: Any, warm_layer: Any) -> Tensor:
    taps, state = mixer.conv_kernel_size, None
    if warm_layer is not None:  # a copy, since the cache is about to change, of as many steps as the taps need
        state = warm_layer.conv_states[0]
        state = pad(state, (taps - 1 - state.shape[-1], 0))
    y = api.causal_conv1d(x, *conv_filter(mixer), activation, initial_state=state)
    if cache is not None:
        cache.update_conv_state(x, mixer.layer_idx, conv_kernel_size=taps)
    return y


def _scan(mixer: Any, arguments: tuple[Any, ...], cache: Any, warm_layer: Any) -> Tensor:
    if cache is None:
        return api.selective_scan(*arguments)
    state = None if warm_layer is None else warm_layer.recurrent_states[0].clone()
    layer, length = cache.layers[mixer.layer_idx], arguments[0].shape[2]
    # Assisted generation rolls back, and for that the cache wants the states after each of the last few tokens.
    wanted = getattr(layer, "recurrent_states_to_keep", 0) if layer.record_past else 0
    if not wanted:
        y, state = api.selective_scan(*arguments, initial_state=state, return_final_state=True)
        cache.update_recurrent_state(state, mixer.layer_idx)
        return y
    ys, states = [], []
    for start, end in pairwise([0, *range(max(length - wanted, 1), length), length]):
        part: list[Any] = [a[..., start:end] if isinstance(a, Tensor) and a.dim() == 3 else a for a in arguments]
        y, state = api.selective_scan(*part, initial_state=state, return_final_state=True)
        ys.append(y)
        states.append(state)
    cache.update_recurrent_state(states, mixer.layer_idx)
    return torch.cat(ys, 2)
