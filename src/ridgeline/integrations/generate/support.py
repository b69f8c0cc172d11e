"""Whether a model, as it is now, computes what our step does. The step calls few of its modules."""

from __future__ import annotations

import re
from itertools import chain
from typing import Any

from torch import nn

from ridgeline.generation import loop
from ridgeline.integrations import mlp, transformers
from ridgeline.integrations.decisions import class_name, known_base
from ridgeline.nn import layers
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.runtime import torch_private

_FOLDERS = {name: name.lower() for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Phi3")}
_FOLDERS |= {"Mamba": "mamba", "FalconMamba": "falcon_mamba", "Jamba": "jamba"}
_MODELS = {f"transformers.models.{folder}.modeling_{folder}.{name}ForCausalLM" for name, folder in _FOLDERS.items()}
# Modules that are read, not called, so they must be the architecture's own.
_READ = re.compile(r"(^|\.)(\w*norm\w*|self_attn|mlp|feed_forward|experts|mixer|mamba|rotary_emb|layers\.\d+)$")
_CALLED = ("torch.nn.modules.", "transformers.activations.", class_name(NVFP4Linear))
_LORA = "peft.tuners.lora.layer.Linear"
_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
_OWN_FORWARDS = "ridgeline.integrations."
_IDLE_HOOKS = "transformers.utils.output_capturing"  # they stay after one call that asked for hidden states
_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")  # as prompt tuning does


def is_known(model: nn.Module) -> bool:
    return known_base(model, _MODELS)


def _is_hooked(module: nn.Module) -> bool:
    replaced = layers.replaced_forward(module)
    if replaced is not None and not class_name(type(replaced)).startswith(_OWN_FORWARDS):
        return True
    if getattr(replaced, "inner", None) is not None:
        return True
    return any(getattr(hook, "__module__", "") != _IDLE_HOOKS for hook in torch_private.forward_hooks(module))


def _why_foreign(name: str, module: Any, own_file: str) -> str | None:
    kind, where = class_name(type(module)), name or "the model"
    if _is_hooked(module):
        return f"{where} has a hook, or its forward was replaced"
    if kind == _LORA and not getattr(module, "lora_variant", None):
        return None
    if type(module).__module__ != own_file and (not kind.startswith(_CALLED) or _READ.search(name)):
        return f"{where} is a {kind}"
    if not type(module).forward.__module__.startswith(("torch.", "transformers.", "ridgeline.")):
        return f"{type(module).forward.__module__} has replaced the forward of {kind}"
    if module.training and (getattr(module, "attention_dropout", 0) or getattr(module, "p", 0)):
        return f"{where} is in training mode, with dropout; call model.eval()"
    if module.training and getattr(module, "gradient_checkpointing", False):
        return f"{where} is in training mode, with checkpointing; call model.eval()"
    if getattr(module, "is_causal", True) is False:
        return f"{where} is not causal"
    if "down_proj" in module._modules and mlp.parts(module)[1] is None:
        return f"the activation of {where} has no kernel"
    if transformers.is_mixer(module) and layers.replaced_forward(module) is None:
        return f"{where} is not accelerated"
    return None


def why_unsupported(model: Any) -> str | None:
    if class_name(type(model)) not in _MODELS:
        return f"{type(model).__name__} is a subclass, which may compute something else"
    if loop.is_watched():
        return "autocast, a global hook, a compiler or a dispatch mode is on"
    for method in _METHODS:
        if method in vars(model) and getattr(vars(model)[method], "__func__", None) is not getattr(type(model), method):
            return f"{method} was replaced"
    for name, module in model.named_modules():
        if reason := _why_foreign(name, module, type(model).__module__):
            return reason
    tensors = list(chain(model.parameters(), model.buffers()))
    if not all(map(layers.is_plain, tensors)):
        return "a weight is sharded, or quantised by another library"
    if len({tensor.device for tensor in tensors}) > 1:
        return "the model lies on several devices"
    if (kind := model.config._attn_implementation) not in (None, *_ATTENTION):
        return f"attn_implementation is {kind!r}"
    indices = [
        [getattr(child, "layer_idx", i) for child in block.children()]
        for i, block in enumerate(model.base_model.layers)
    ]
    if len(indices) != model.config.num_hidden_layers or any(set(own) != {i} for i, own in enumerate(indices)):
        return "layers were removed or reordered"
    return None
