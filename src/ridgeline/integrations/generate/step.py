"""One token through a transformers model. An attention layer takes five launches, and a Mamba layer four or six."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from ridgeline.generation.step import ResidualStream
from ridgeline.integrations import mlp
from ridgeline.integrations.generate import hybrids, mixers, mixtures
from ridgeline.integrations.generate.state import State
from ridgeline.nn.layers import matrix_or_module as layer
from ridgeline.runtime.layouts import working_dtype


def _first(module: nn.Module, *names: str) -> Any:
    """The architectures have different names for the same part."""
    return next((module._modules[name] for name in names if name in module._modules), None)


def _block(block: Any, stream: ResidualStream, state: State, positions: Tensor) -> None:
    mixer, norm = _first(block, "self_attn", "mixer", "mamba"), state.norm(_first(block, "input_layernorm", "norm"))
    after_mixer = after_mlp = None
    if "post_feedforward_layernorm" in block._modules:  # Gemma 2 and 3
        after_mixer, after_mlp = (
            state.norm(block.post_attention_layernorm),
            state.norm(block.post_feedforward_layernorm),
        )
    stream.add_projection(*mixers.mix(mixer, partial(stream.project, norm), state, positions), after_mixer)
    if (feed_forward := _first(block, "mlp", "feed_forward")) is None:
        return
    norm = state.norm(_first(block, "pre_feedforward_layernorm", "pre_ff_layernorm", "post_attention_layernorm"))
    if "experts" in feed_forward._modules:
        mixtures.add(feed_forward, stream, norm)
    else:
        layers, activation = mlp.parts(feed_forward)
        stream.add_mlp(norm, [layer(each) for each in layers], str(activation), after_mlp)


def step(model: Any, state: State, tokens: Tensor, positions: Tensor) -> Tensor:
    base, kind, x = model.base_model, model.config.model_type, model.get_input_embeddings()(tokens)
    x = x * base.embedding_multiplier if kind in ("falcon_h1", "granitemoehybrid") else x
    stream = ResidualStream(x, working_dtype(x) if getattr(base.layers[0], "residual_in_fp32", False) else x.dtype)
    run = partial(hybrids.zamba2, x) if kind == "zamba2" else hybrids.BLOCKS.get(kind, _block)
    for block in base.layers:
        run(block, stream, state, positions)
    logits = stream.project(state.norm(_first(base, "norm", "norm_f", "final_layernorm")), layer(model.lm_head))[0]
    if kind == "falcon_h1":
        return logits * base.lm_head_multiplier
    if kind == "granitemoehybrid":
        return logits / model.config.logits_scaling
    cap = model.config.final_logit_softcapping if kind in ("gemma2", "gemma3_text") else None
    return logits if cap is None else (logits / cap).tanh() * cap
