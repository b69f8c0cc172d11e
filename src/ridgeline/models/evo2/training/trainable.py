"""Make a model trainable, by adapters or as a whole, and write what it has learnt as a folder that loads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ridgeline.io.extras import require
from ridgeline.models.evo2 import adapter_files, compression, files, fp8
from ridgeline.models.evo2.model import Network
from ridgeline.models.evo2.placement import FLOAT32
from ridgeline.models.evo2.training.options import Training
from ridgeline.nn import HyenaMixer
from ridgeline.nn.adapters import Adapted

_RANK = 16
_FASTEST_POLE = -1e30  # minus infinity would make its own gradient NaN
_POLES = "parametrizations.log_poles.original"


class _Rescaled(nn.Module):
    """Learns the logarithm of a factor. So a pole keeps its sign, and a slow one changes as slowly as a fast one."""

    start: Tensor

    def __init__(self, log_poles: Tensor) -> None:
        super().__init__()
        self.register_buffer("start", log_poles.detach().clamp(min=_FASTEST_POLE), persistent=False)

    def forward(self, log_factors: Tensor) -> Tensor:
        return self.start * log_factors.exp()

    def right_inverse(self, log_poles: Tensor) -> Tensor:
        return torch.zeros_like(log_poles)


def whole(tensor: Any) -> Tensor:
    """Return it on the CPU. If it is sharded, every rank must call this."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


class Adapters:
    """The model's own weights stay frozen, in whatever form they have."""

    def __init__(self, model: Network, options: Training, base: adapter_files.Base) -> None:
        if any(isinstance(module, Adapted) for module in model.modules()):
            raise ValueError("the model already has adapters on smaller weights; export it, and fine-tune that")
        peft, rank = require("peft", "finetune"), options.rank or _RANK
        names = {name.rpartition(".")[2] for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
        self._config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=sorted(names))
        self._model, self._base = model, base
        with torch.random.fork_rng([]):  # peft draws on the CPU
            torch.default_generator.manual_seed(options.seed)
            peft.get_peft_model(model, self._config)
        for parameter in model.parameters():
            if parameter.requires_grad:  # peft has drawn it in the dtype of the weights, if that is a float
                parameter.data = parameter.data.float()

    def write(self, folder: Path, writes: bool) -> None:
        if writes:
            trained = {name: whole(x) for name, x in self._model.named_parameters() if x.requires_grad}
            adapter_files.write(folder, trained, self._config, self._base)


class AllWeights:
    """The model is in float32. Its FP8 projections are rounded from weights of that type in every pass."""

    def __init__(self, model: Network, dtype: torch.dtype) -> None:
        if kind := compression.kind_of(model):
            raise ValueError(f"weights in {kind} are frozen; train adapters on them, or all weights without weights=")
        self._model, self._dtype = model.requires_grad_(True), dtype
        for module in list(model.modules()):
            if isinstance(module, HyenaMixer) and module.log_poles is not None:
                parametrize.register_parametrization(module, "log_poles", _Rescaled(module.log_poles))
            elif isinstance(module, fp8.FP8Projection):
                module.master = nn.Parameter(module.dense(torch.float32))
            elif isinstance(module, fp8.TokenTable):  # which stands for these, and would not follow them
                model.embedding_layer.requires_grad_(False)
                model.get_submodule("blocks.0.pre_norm").requires_grad_(False)

    def _stored(self, name: str, tensor: Tensor) -> tuple[str, Tensor]:
        if name.endswith(_POLES):
            start = self._model.get_buffer(name.removesuffix("original") + "0.start")
            return name.removesuffix(_POLES) + "log_poles", start.cpu() * tensor.exp()
        if name.endswith(".master"):
            layer = name.removesuffix("master")
            return f"{layer}codes", fp8.to_e4m3(tensor, self._model.get_buffer(f"{layer}scales")[1].cpu()).view(
                torch.uint8
            )
        return name, tensor if name.endswith(FLOAT32) else tensor.to(self._dtype)

    def write(self, folder: Path, writes: bool) -> None:
        state: dict[str, Tensor] = {}
        for name, own in self._model.state_dict().items():
            if name.endswith(".codes"):  # its master weights stand for it
                continue
            tensor = whole(own)
            if writes:
                state.update([self._stored(name, tensor)])
        if writes:
            files.write_state(state, self._model.config, None, folder)
