"""One token through a layer of the Mamba-2 hybrids that are not built as Llama's or Jamba's."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.generation.step import ResidualStream, project
from ridgeline.integrations.generate import mixers, mixtures
from ridgeline.integrations.generate.state import State
from ridgeline.nn.layers import matrix_or_module as layer


def _called(module: Any, x: Tensor, *more: Any) -> Tensor:
    return module(x[:, None], *more)[:, 0]


def _nemotron_h(block: Any, stream: ResidualStream, state: State, positions: Tensor) -> None:
    """Each layer has only one of a scan, attention, an ungated MLP and a mixture of those."""
    mixer, norm = block.mixer, state.norm(block.norm)
    if "experts" in mixer._modules:
        x = stream.normed(norm)
        stream.add(mixer.fc2_latent_proj(mixtures.routed(mixer, x, mixer.fc1_latent_proj(x))))
        stream.add(_called(mixer.shared_experts, x))
    elif "up_proj" in mixer._modules:
        stream.add_projection(mixer.act_fn(stream.project(norm, layer(mixer.up_proj))[0]), layer(mixer.down_proj))
    else:
        stream.add_projection(*mixers.mix(mixer, partial(stream.project, norm), state, positions))


def _granite(block: Any, stream: ResidualStream, state: State, positions: Tensor) -> None:
    projection = partial(stream.project, state.norm(block.input_layernorm))
    mixed = project(*mixers.mix(block.mamba or block.self_attn, projection, state, positions))[0]
    stream.add(mixed * block.residual_multiplier)
    x = stream.normed(state.norm(block.post_attention_layernorm))
    y = _called(block.shared_mlp, x)
    stream.add(
        (y + mixtures.routed(block.block_sparse_moe, x, x) if block.has_experts else y) * block.residual_multiplier
    )


def _falcon_h1(block: Any, stream: ResidualStream, state: State, positions: Tensor) -> None:
    """A scan and attention stand side by side, and nearly everything has a multiplier."""
    mamba, attention, x = block.mamba, block.self_attn, stream.normed(state.norm(block.input_layernorm))
    projected = (project(x * mamba.ssm_in_multiplier, layer(mamba.in_proj))[0] * mamba.mup_vector[0]).to(x.dtype)
    scanned = project(mixers.scan(mamba, projected, state), layer(mamba.out_proj))[0]
    q, k, v = mixers.queries_keys_values(attention, partial(project, x * block.attention_in_multiplier))
    attended = mixers.attend(attention, (q, k * attention.key_multiplier, v), state, attention.layer_idx, positions)
    attended = project(attended, layer(attention.o_proj))[0]
    stream.add(torch.add(scanned * block.ssm_out_multiplier, attended, alpha=block.attn_out_multiplier))
    stream.add(_called(block.feed_forward, stream.normed(state.norm(block.pre_ff_layernorm))))


def _shared_transformer(block: Any, x: Tensor, state: State, index: int, positions: Tensor) -> Tensor:
    attention, x = block.self_attn, state.norm(block.input_layernorm)(x)
    qkv = mixers.queries_keys_values(attention, partial(project, x))
    if attention.config.use_shared_attention_adapter:
        adapters = (getattr(attention, f"linear_{name}_adapter_list")[attention.layer_dic[index]] for name in "qkv")
        qkv = [part + _called(adapter, x) for part, adapter in zip(qkv, adapters, strict=True)]
    x = project(mixers.attend(attention, qkv, state, index, positions), layer(attention.o_proj))[0]
    return _called(block.feed_forward, state.norm(block.pre_ff_layernorm)(x), index)


def zamba2(embeddings: Tensor, block: Any, stream: ResidualStream, state: State, positions: Tensor) -> None:
    """In some layers a shared transformer reads the stream beside the embeddings, and adds to the scan's input."""
    decoder = getattr(block, "mamba_decoder", block)
    norm = state.norm(decoder.input_layernorm)
    projection: Any = partial(stream.project, norm)
    if decoder is not block:
        both = torch.cat([x := stream.total(), embeddings], 1)
        shared = _shared_transformer(block.shared_transformer, both, state, decoder.mamba.layer_idx, positions)
        projection = partial(project, norm(x + project(shared, layer(block.linear))[0]))
    stream.add_projection(*mixers.mix(decoder.mamba, projection, state, positions))


BLOCKS = {"nemotron_h": _nemotron_h, "granitemoehybrid": _granite, "falcon_h1": _falcon_h1}
