"""One token through a transformers model. An attention layer takes five launches, and a Mamba layer six."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ridgeline.generation.step import KVCache, Norm, ResidualStream, project
from ridgeline.integrations import mlp
from ridgeline.integrations.generate import mixtures
from ridgeline.integrations.generate.state import Recurrent, State, mixer_of
from ridgeline.integrations.transformers import SILU, inner_norms
from ridgeline.nn.layers import matrix_or_module as layer
from ridgeline.nn.mamba import conv_filter
from ridgeline.ops.mamba.api import causal_conv1d_step, selective_scan_step
from ridgeline.ops.mlp.calls import Matrix
from ridgeline.ops.norm.api import rms_norm
from ridgeline.runtime.layouts import working_dtype


def _first(module: nn.Module, *names: str) -> Any:
    """The architectures have different names for the same part."""
    return next((module._modules[name] for name in names if name in module._modules), None)


def _attend(mixer: Any, stream: ResidualStream, norm: Norm, state: State, positions: Tensor) -> Tensor:
    config, index = mixer.config, mixer.layer_idx
    cache: KVCache = state.layers[index]
    if "qkv_proj" in mixer._modules:
        sizes = [heads * mixer.head_dim for heads in (config.num_attention_heads, *[config.num_key_value_heads] * 2)]
        q, k, v = stream.project(norm, layer(mixer.qkv_proj))[0].split(sizes, 1)
    else:
        q, k, v = stream.project(norm, layer(mixer.q_proj), layer(mixer.k_proj), layer(mixer.v_proj))
    options: dict[str, Any] = {"window": state.windows[index]}
    if (tables := state.derived.get(getattr(mixer, "layer_type", None), state.derived.get(None))) is not None:
        options |= {"cos": tables[0], "sin": tables[1]}
    if "q_norm" in mixer._modules:
        q_norm, k_norm = state.norm(mixer.q_norm), state.norm(mixer.k_norm)
        options |= {"q_norm": q_norm.weight, "k_norm": k_norm.weight, "eps": q_norm.eps}
    # transformers' SDPA has no soft cap, and the prompt has gone through that.
    if config.model_type == "gemma2" and config._attn_implementation != "sdpa":
        options["softcap"] = float(mixer.attn_logit_softcapping or 0)
    return cache.attend(q, k, v, positions, float(mixer.scaling), **options)


def _scan(mixer: Any, stream: ResidualStream, norm: Norm, state: State) -> Tensor:
    own: Recurrent = state.layers[mixer.layer_idx]
    x, z = stream.project(norm, layer(mixer.in_proj))[0].chunk(2, 1)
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


def _block(block: Any, stream: ResidualStream, state: State, positions: Tensor) -> None:
    mixer, norm = mixer_of(block), state.norm(_first(block, "input_layernorm", "norm"))
    after_mixer = after_mlp = None
    if "post_feedforward_layernorm" in block._modules:  # Gemma 2 and 3
        after_mixer, after_mlp = (
            state.norm(block.post_attention_layernorm),
            state.norm(block.post_feedforward_layernorm),
        )
    if isinstance(state.layers[mixer.layer_idx], Recurrent):
        stream.add_projection(_scan(mixer, stream, norm, state), layer(mixer.out_proj))
    else:
        stream.add_projection(_attend(mixer, stream, norm, state, positions), layer(mixer.o_proj), after_mixer)
    if (feed_forward := _first(block, "mlp", "feed_forward")) is None:
        return
    norm = state.norm(_first(block, "pre_feedforward_layernorm", "pre_ff_layernorm", "post_attention_layernorm"))
    if "experts" in feed_forward._modules:
        mixtures.add(feed_forward, stream, norm)
    else:
        layers, activation = mlp.parts(feed_forward)
        stream.add_mlp(norm, [layer(each) for each in layers], str(activation), after_mlp)


def step(model: Any, state: State, tokens: Tensor, positions: Tensor) -> Tensor:
    base, x = model.base_model, model.get_input_embeddings()(tokens)
    stream = ResidualStream(x, working_dtype(x) if getattr(base.layers[0], "residual_in_fp32", False) else x.dtype)
    for block in base.layers:
        _block(block, stream, state, positions)
    logits = stream.project(state.norm(_first(base, "norm", "norm_f", "final_layernorm")), layer(model.lm_head))[0]
    cap = model.config.final_logit_softcapping if model.config.model_type in ("gemma2", "gemma3_text") else None
    return logits if cap is None else (logits / cap).tanh() * cap
