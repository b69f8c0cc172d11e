"""One token through attention or a scan, on the loop's state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ridgeline.generation.step import Layer, project
from ridgeline.integrations import mamba2
from ridgeline.integrations.generate.state import State
from ridgeline.integrations.transformers import SILU, inner_norms, is_mamba2
from ridgeline.nn import mamba2_inner
from ridgeline.nn.layers import matrices
from ridgeline.nn.layers import matrix_or_module as layer
from ridgeline.nn.mamba import conv_filter
from ridgeline.ops.mamba.api import causal_conv1d_step, selective_scan_step
from ridgeline.ops.mamba.mixer_step import MixerStepCall, has_kernels, mixer_step
from ridgeline.ops.mlp.calls import Matrix
from ridgeline.ops.norm.api import rms_norm

Projection = Callable[..., Sequence[Tensor]]  # gives each layer's result for the mixer's input


def queries_keys_values(mixer: Any, projection: Projection) -> Sequence[Tensor]:
    if "qkv_proj" not in mixer._modules:
        return projection(layer(mixer.q_proj), layer(mixer.k_proj), layer(mixer.v_proj))
    heads = mixer.config.num_attention_heads, *[mixer.config.num_key_value_heads] * 2
    return projection(layer(mixer.qkv_proj))[0].split([count * mixer.head_dim for count in heads], 1)


def attend(mixer: Any, qkv: Sequence[Tensor], state: State, index: int, positions: Tensor) -> Tensor:
    config, (q, k, v) = mixer.config, qkv
    options: dict[str, Any] = {"window": state.windows[index]}
    if (tables := state.derived.get(getattr(mixer, "layer_type", None), state.derived.get(None))) is not None:
        options |= {"cos": tables[0], "sin": tables[1]}
    if "q_norm" in mixer._modules:
        q_norm, k_norm = state.norm(mixer.q_norm), state.norm(mixer.k_norm)
        options |= {"q_norm": q_norm.weight, "k_norm": k_norm.weight, "eps": q_norm.eps}
    # transformers' SDPA has no soft cap, and the prompt has gone through that.
    if config.model_type == "gemma2" and config._attn_implementation != "sdpa":
        options["softcap"] = float(mixer.attn_logit_softcapping or 0)
    return state.attention[index].attend(q, k, v, positions, float(mixer.scaling), **options)


def _fused_scan(mixer: Any, x: Tensor, z: Tensor, state: State) -> Tensor | None:
    """Return None unless two launches can take all between the large projections."""
    found = matrices(mixer.x_proj, mixer.dt_proj)
    if found is None or any(each.is_packed for each in found) or inner_norms(mixer) or mixer.activation not in SILU:
        return None
    x_proj, dt_proj = found
    if x_proj.bias is not None or dt_proj.bias is None:
        return None
    weights = *conv_filter(mixer), x_proj.weight, dt_proj.weight, dt_proj.bias, state.derived[mixer], mixer.D
    call = MixerStepCall(x, z, *weights, *state.recurrent[mixer.layer_idx])
    return mixer_step(call) if has_kernels(call) else None


def scan(mixer: Any, projected: Tensor, state: State) -> Tensor:
    """Return the output projection's input."""
    own = state.recurrent[mixer.layer_idx]
    if is_mamba2(mixer):  # like transformers' own step, with no limit on dt
        return mamba2_inner.step(mamba2.inner(mixer, state.derived[mixer])._replace(dt_limit=None), projected, *own)
    x, z = projected.chunk(2, 1)
    if (y := _fused_scan(mixer, x, z, state)) is not None:
        return y
    activation, states = "silu" if mixer.activation in SILU else None, own.scan.shape[2]
    x = causal_conv1d_step(x, *conv_filter(mixer), activation, state=own.conv)
    x = x if activation else mixer.act(x)
    projected = project(x, layer(mixer.x_proj))[0]
    parts = list(projected.split([projected.shape[1] - 2 * states, states, states], 1))
    for i, module in enumerate(inner_norms(mixer)):
        weight, eps, _ = state.norm(module)  # FalconMamba's weight is a buffer that it never uses
        parts[i] = rms_norm(parts[i], weight if "weight" in module._parameters else None, eps)
    dt_proj, bias = layer(mixer.dt_proj), None
    if isinstance(dt_proj, Matrix):  # the scan adds the bias, in float32
        dt_proj, bias = dt_proj._replace(bias=None), dt_proj.bias
    delta = project(parts[0], dt_proj)[0]
    return selective_scan_step(
        x, delta, state.derived[mixer], parts[1], parts[2], mixer.D, z, bias, True, state=own.scan
    )


def mix(mixer: Any, projection: Projection, state: State, positions: Tensor) -> tuple[Tensor, Layer]:
    """Return the input of either kind's output projection, and that projection."""
    if "A_log" in mixer._parameters:
        return scan(mixer, projection(layer(mixer.in_proj))[0], state), layer(mixer.out_proj)
    return attend(mixer, queries_keys_values(mixer, projection), state, mixer.layer_idx, positions), layer(mixer.o_proj)
