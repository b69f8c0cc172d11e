"""Whether a model, as it is now, computes what our step does. The step calls few of its modules."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from torch import nn

from ridgeline.generation import loop
from ridgeline.integrations import mamba2, mlp
from ridgeline.integrations.decisions import class_name, known_base
from ridgeline.nn import adapters, layers
from ridgeline.nn.experts import NVFP4Experts
from ridgeline.nn.fp8 import FP8Linear
from ridgeline.nn.nvfp4 import NVFP4Linear
from ridgeline.ops.attention import routes as attention_routes
from ridgeline.runtime import torch_private

_FOLDERS = {name: name.lower() for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Phi3")}
_FOLDERS |= {"Mamba": "mamba", "FalconMamba": "falcon_mamba", "Jamba": "jamba"}
_FOLDERS |= {"Mixtral": "mixtral", "Qwen3Moe": "qwen3_moe", "Glm4Moe": "glm4_moe"}
_FOLDERS |= {name: folder for folder, name, _ in mamba2.ARCHITECTURES}
_MODELS = {f"transformers.models.{folder}.modeling_{folder}.{name}ForCausalLM" for name, folder in _FOLDERS.items()}
# Modules that are read, not called, so they must be the architecture's own.
_READ = re.compile(r"(^|\.)(\w*norm\w*|self_attn|mlp|feed_forward|experts|gate|mixer|mamba|rotary_emb|layers\.\d+)$")
_CALLED = ("torch.nn.modules.", "transformers.activations.", class_name(NVFP4Linear), class_name(FP8Linear))
_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
_VERDICTS_KEPT = 2**13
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


@lru_cache(_VERDICTS_KEPT)
def _why_foreign(name: str, kind: type, forward: Any, own_file: str) -> str | None:
    if adapters.is_peft(kind) or kind is NVFP4Experts:
        return None
    # A Mamba-2 mixer calls a norm that it does not know. Nemotron-H's has been Zamba2's, and Falcon-H1 may have none.
    is_called = name.endswith(("mixer.norm", "mamba.norm")) and kind.__name__ in ("Zamba2RMSNormGated", "Identity")
    if (
        kind.__module__ != own_file
        and not is_called
        and (not class_name(kind).startswith(_CALLED) or _READ.search(name))
    ):
        return f"is a {class_name(kind)}"
    if not forward.__module__.startswith(("torch.", "transformers.", "ridgeline.")):
        return f"has its class's forward from {forward.__module__}"
    return None


def _why_unusual(module: Any) -> str | None:
    own = vars(module)  # a module is slow to say that it lacks an attribute
    if _is_hooked(module):
        return "has a hook, or its forward was replaced"
    if own.get("lora_variant"):
        return "has a variant of LoRA"
    if module.training and any(map(own.get, ("attention_dropout", "p", "jitter_noise", "gradient_checkpointing"))):
        return "is in training mode, with dropout or checkpointing; call model.eval()"
    if own.get("is_causal") is False:
        return "is not causal"
    if "o_proj" in module._modules and (reason := attention_routes.why_no_kernel(own.get("head_dim", 0))):
        return f"has heads that decode attention does not take: {reason}"
    if mlp.is_gated(module) and mlp.parts(module)[1] is None:
        return "has an activation with no kernel"
    if "A_log" in module._parameters and layers.replaced_forward(module) is None:
        return "is not accelerated"
    return None


def why_unsupported(model: Any) -> str | None:
    if class_name(type(model)) not in _MODELS:
        return f"{type(model).__name__} is a subclass, which may compute something else"
    if loop.is_watched():
        return "autocast, a global hook, a compiler or a dispatch mode is on"
    for method in _METHODS:
        if method in vars(model) and getattr(vars(model)[method], "__func__", None) is not getattr(type(model), method):
            return f"{method} was replaced"
    tensors = []
    for name, module in model.named_modules():
        kind: Any = type(module)
        if reason := _why_foreign(name, kind, kind.forward, type(model).__module__) or _why_unusual(module):
            return f"{name or 'the model'} {reason}"
        tensors += [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]
    if not all(map(layers.is_plain, tensors)):
        return "a weight is sharded, or quantised by another library"
    if len({tensor.device for tensor in tensors}) > 1:
        return "the model lies on several devices"
    if (kind := model.config._attn_implementation) not in (None, *_ATTENTION):
        return f"attn_implementation is {kind!r}"
    indices = [
        [vars(child).get("layer_idx", i) for child in getattr(block, "mamba_decoder", block).children()]
        for i, block in enumerate(model.base_model.layers)
    ]
    if len(indices) != model.config.num_hidden_layers or any(set(own) != {i} for i, own in enumerate(indices)):
        return "layers were removed or reordered"
    return None
