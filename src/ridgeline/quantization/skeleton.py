"""Build a transformers model without memory for its parameters."""

from __future__ import annotations

import copy
import threading
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def build(kind: Any, config: Any) -> Any:
    """Return a model whose parameters are on the meta device. Its buffers are real, since checkpoints lack some."""
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        is_ours = threading.get_ident() == thread and not parameter.is_meta  # a meta one is being tied
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad) if is_ours else None

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return (kind._from_config if issubclass(kind, nn.Module) else kind.from_config)(copy.deepcopy(config))
