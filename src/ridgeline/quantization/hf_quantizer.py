"""The quantiser behind `NVFP4Config`. Importing this needs transformers, and registers it there.

While the model loads, each chosen weight is rounded, put aside, and replaced by an empty one. The modules change their
classes only afterwards, since transformers initialises and dispatches a model by its dense layers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer

from ridgeline.integrations import experts
from ridgeline.integrations.patching import Report
from ridgeline.io import checkpoints
from ridgeline.io.extras import require
from ridgeline.nn.nvfp4 import convert, require_finite
from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor
from ridgeline.quantization import groups, placement, saving, schemes, selection
from ridgeline.quantization.dequantizing import dequantize_model
from ridgeline.quantization.on_load import METHOD, Refusal
from ridgeline.quantization.rounding import Rounding


class _Round(ConversionOps):
    def __init__(self, receive: Callable[[str, Tensor], Tensor]) -> None:
        self._receive = receive

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Any]:  # type: ignore[override]
        return {
            key: self._receive(key, each[0] if isinstance(each, list) else each) for key, each in input_dict.items()
        }


class _Loading:
    """The weights that have arrived. Layers that share a global scale wait for each other."""

    def __init__(self, model: Any, config: Any, device: Any) -> None:
        self.modules = dict(model.named_modules())
        self.rounding = Rounding(config.search, config.rotation, config.share_scales, config.device or device)
        self.reasons = selection.Selection(self.modules, config.skip, config.towers, is_loading=True).reasons()
        ties = model.all_tied_weights_keys
        for name in {key.rpartition(".")[0] for key in (*ties, *ties.values())} & self.reasons.keys():
            self.reasons[name] = self.reasons[name] or "its weight is tied to another module's"
        chosen = {name: self.modules[name] for name, reason in self.reasons.items() if reason is None}
        self.shapes = {key: parameter.shape for key, parameter in model.named_parameters(remove_duplicate=False)}
        self.chosen = {key for key, shape in self.shapes.items() if key.rpartition(".")[0] in chosen and len(shape) > 1}
        linear = [name for name, module in chosen.items() if isinstance(module, nn.Linear)]
        self.groups = {
            name: group for group in (groups.joined(linear) if config.share_scales else ()) for name in group
        }
        self.waiting: dict[str, Tensor] = {}
        self.rounded: dict[str, dict[str, NVFP4Tensor]] = {}
        self.progress, self.received = config.progress, 0
        self.error: Exception | None = None

    def _rounding(self, dense: Tensor) -> Rounding:
        return self.rounding if dense.device.type == "cpu" else replace(self.rounding, device=None)

    def _round_group(self, names: list[str]) -> None:
        dense = {name: self.waiting.pop(name) for name in names if name in self.waiting}
        shared = self.rounding.global_scale(list(dense.values())) if len(names) > 1 else None
        self.rounded |= {name: {"weight": self._rounding(w).layer(w, shared)} for name, w in dense.items()}

    def _take(self, key: str, dense: Tensor) -> None:
        name, _, own = key.rpartition(".")
        if self.progress is not None:
            self.progress(name, self.received, len(self.chosen))
        self.received += 1
        self._require_shape(key, dense)
        require_finite(key, dense)
        if isinstance(self.modules[name], nn.Linear):
            self.waiting[name], group = dense, self.groups.get(name, [name])
            if all(member in self.waiting for member in group):
                self._round_group(group)
        else:
            found = self._rounding(dense).experts(experts.split(self.modules[name], own, dense))
            self.rounded.setdefault(name, {}).update(found)

    def _require_shape(self, key: str, tensor: Tensor) -> None:
        """transformers 5.17 checks no shape once there is a quantiser."""
        if tensor.shape != self.shapes[key]:
            raise Refusal(f"{key} has shape {tuple(tensor.shape)}, and the config asks for {tuple(self.shapes[key])}")

    def receive(self, key: str, dense: Tensor) -> Tensor:
        if key not in self.chosen:  # it was made together with one that is
            return dense
        try:
            if self.error is None:
                self._take(key, dense)
        except Exception as error:  # `finish` raises it. transformers would raise one that does not name the cause.
            self.error = Refusal(*error.args) if isinstance(error, ValueError) else error
        return dense.new_empty((0,) * dense.dim())

    def finish(self) -> Report:
        if self.error is not None:
            raise self.error
        for key, parameter in self.modules[""].named_parameters():
            if key not in self.chosen:
                self._require_shape(key, parameter)
        while self.waiting:
            self._round_group(self.groups[next(iter(self.waiting))])
        for name, weights in self.rounded.items():
            module = self.modules[name]
            if isinstance(module, nn.Linear):
                convert(module, weights["weight"], self.rounding.block(module.in_features))
            elif "down" not in weights or "up" not in weights:
                raise ValueError(f"the checkpoint lacks some of the weights of {name}")
            else:
                experts.convert(module, weights)
        unread = {
            name: "the checkpoint lacks it"
            for name, why in self.reasons.items()
            if not why and name not in self.rounded
        }
        return selection.report(self.modules, self.reasons | unread, {})


@register_quantizer(METHOD)
class NVFP4Quantizer(HfQuantizer):
    """Pickled models name this class, so it may not move.

    Attributes:
        report: What `quantize_model` would have returned.
    """

    report: Report

    def update_device_map(self, device_map: Any) -> Any:
        if isinstance(device_map, dict):
            placement.refuse_disk(device_map)
        return device_map

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        for folder in {Path(file).parent for file in options.get("checkpoint_files") or ()}:
            if (folder / checkpoints.CONFIG).exists() and schemes.find(folder)[1] is not None:
                raise ValueError(f"{folder} is already quantised; open it with ridgeline.nvfp4.load_model")
        device_map = options.get("device_map")
        if isinstance(device_map, dict):
            gpu = next((each for each in map(torch.device, device_map.values()) if each.type != "cpu"), None)
        else:
            gpu = torch.device("cuda") if device_map is not None and torch.cuda.is_available() else None
        try:
            self._loading = _Loading(model, self.quantization_config, gpu)
        except ValueError as error:
            raise Refusal(*error.args) from None

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._loading.chosen

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return (BLOCK_BYTES + 1) / BLOCK if param_name in self._loading.chosen else param.element_size()

    def get_quantize_ops(self) -> _Round:
        return _Round(self._loading.receive)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        is_dispatched = any("_hf_hook" in vars(module) for module in model.modules())
        if is_dispatched:  # its hooks know the empty weights, and would keep buffers on the GPU
            placement.refuse_disk(device_map := model.hf_device_map)
            require("accelerate.hooks").remove_hook_from_submodules(model)
        self.report = vars(self).pop("_loading").finish()
        if is_dispatched:
            placement.dispatch(model, device_map)
        saving.take_over_saving(model)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_model(model, dtype=dtype)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
