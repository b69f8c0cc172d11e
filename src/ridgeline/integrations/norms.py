"""transformers' RMSNorms of Llama's kind, which take several passes over their input, most of them in float32."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.integrations import transformers
from ridgeline.integrations.decisions import own_class_name
from ridgeline.nn import layers
from ridgeline.ops.norm.api import rms_norm
from ridgeline.runtime import device as devices
from ridgeline.runtime import torch_private


def _instructions(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    return code.co_code, code.co_names, [each for each in code.co_consts if not isinstance(each, str)]


@cache
def _is_llama_s(function: Any) -> bool:
    """Most models have a copy of that class. Another library may have replaced either `forward`."""
    original = importlib.import_module("transformers.models.llama.modeling_llama").LlamaRMSNorm.forward
    is_untouched = all(each.__module__.startswith("transformers.") for each in (function, original))
    return is_untouched and _instructions(function) == _instructions(original)


def find(modules: Mapping[str, nn.Module]) -> list[str]:
    """Return the names of those that `forward` computes. A mixer sees to its own."""
    return [
        name
        for name, module in modules.items()
        if re.fullmatch(r"transformers\.models\..*RMSNorm", own_class_name(module))
        and _is_llama_s(type(module).forward)
        and not transformers.is_mixer(modules[name.rpartition(".")[0]])
    ]


def _runs_in_16_bits(x: Tensor) -> bool:
    """A model that runs in float32 throughout is there for its last bits, and keeps transformers' own."""
    return x.element_size() == 2 or (x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type))


def forward(norm: Any, hidden_states: Tensor) -> Tensor:
    """With two dtypes the class's own result has the wider one, and a compiler fuses the norm with its neighbours."""
    x, weight = hidden_states, norm.weight
    is_plain = torch_private.is_eager() and layers.is_plain(x) and layers.is_plain(weight)
    fits = is_plain and x.dtype == weight.dtype and weight.shape == x.shape[-1:]
    if fits and devices.why_no_kernels(x.device) is None and _runs_in_16_bits(x):
        return rms_norm(x, weight, norm.variance_epsilon)
    return type(norm).forward(norm, x)
