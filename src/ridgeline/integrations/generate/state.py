"""What the step reads beside the weights, at addresses that stay: each layer's state, and tables made from weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ridgeline.generation.step import KVCache, Norm
from ridgeline.integrations.transformers import is_mamba2
from ridgeline.runtime.layouts import working_dtype

_ALWAYS_WINDOWED = ("mistral", "phi3", "mixtral", "qwen3_moe")


def new_cache(model: Any) -> Any:
    from transformers import DynamicCache

    return DynamicCache(config=model.config)


def rotary_kinds(model: Any) -> list[str | None]:
    """Return the layer types that have a rotary embedding of their own, or None for one that all layers share."""
    if (rotary := getattr(model.base_model, "rotary_emb", None)) is None:
        return []
    return list(dict.fromkeys(model.config.layer_types)) if isinstance(rotary.rope_type, dict) else [None]


class Recurrent(NamedTuple):
    conv: Tensor
    scan: Tensor


class State:
    def __init__(self, model: Any, rows: int, capacity: int) -> None:
        like, config = model.get_input_embeddings().weight, model.config
        self._capacity = capacity
        self.recurrent: dict[int, Recurrent] = {}  # by layer. One may have both kinds, or neither.
        self.attention: dict[int, KVCache] = {}
        for i, block in enumerate(model.base_model.layers):
            for mixer in block.modules():
                if "A_log" in mixer._parameters:
                    conv = like.new_empty(rows, len(mixer.conv1d.weight), mixer.conv_kernel_size)
                    size = (mixer.head_dim, mixer.ssm_state_size) if is_mamba2(mixer) else ()
                    scan = like.new_empty((rows, *mixer.A_log.shape, *size), dtype=working_dtype(like))
                    self.recurrent[i] = Recurrent(conv, scan)
                elif "o_proj" in mixer._modules:
                    shape = (rows, config.num_key_value_heads, capacity, mixer.head_dim)
                    self.attention[i] = KVCache(shape, config.num_attention_heads, like)
        shared = config.sliding_window if config.model_type in _ALWAYS_WINDOWED else None
        self.windows = [getattr(layer, "sliding_window", None) or shared or 0 for layer in new_cache(model).layers]
        self.derived: dict[Any, Tensor] = {}

    def store(self, cache: Any, targets: list[Any], lengths: list[int]) -> None:
        """Take over transformers' cache, whose rows are padded on the left. A sliding layer has only its last keys."""
        for i, (rows, length) in enumerate(zip(targets, lengths, strict=True)):
            for index, (conv, scan) in self.recurrent.items():
                theirs = cache.layers[index]
                conv[rows], scan[rows] = theirs.conv_states[0][i], theirs.recurrent_states[0][i]
            for index, own in self.attention.items():
                theirs = cache.layers[index]
                kept = min(length, theirs.keys.shape[2])
                own.write(rows, length - kept, theirs.keys[i, :, -kept:], theirs.values[i, :, -kept:])

    def _set(self, key: Any, value: Tensor) -> None:
        if self.derived.setdefault(key, value) is not value:
            self.derived[key].copy_(value)

    def derive(self, model: Any, unscaled: int | None) -> None:
        """Each call does this anew, since a weight may have changed in place.

        Args:
            unscaled: No position reaches this, and the rotary embedding would change its frequencies if it saw one.
        """
        like = model.get_input_embeddings().weight
        positions = torch.arange(self._capacity, device=like.device)[None].clamp(max=(unscaled or self._capacity) - 1)
        for kind in rotary_kinds(model):
            tables = model.base_model.rotary_emb(like, positions, *([] if kind is None else [kind]))
            self._set(kind, torch.cat(tables).chunk(2, 2)[0].contiguous())  # transformers repeats each half
        has_offsets = model.config.model_type.startswith("gemma")
        for module in model.modules():
            if "A_log" in module._parameters:
                self._set(module, module.A_log.to(working_dtype(module.A_log)).exp().neg_())
            elif has_offsets and type(module).__name__.endswith("RMSNorm"):
                self._set(module, module.weight.to(working_dtype(module.weight)) + 1)

    def norm(self, module: nn.Module) -> Norm:
        own: Any = module
        return Norm(self.derived.get(own, own.weight), own.eps if hasattr(own, "eps") else own.variance_epsilon)
