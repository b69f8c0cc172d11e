"""Round the weights of layers and of stacked experts, with or without what calibration has learnt of their inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ridgeline.ops.hadamard.api import hadamard
from ridgeline.ops.hadamard.checks import as_size
from ridgeline.ops.hadamard.matrices import LARGEST_SIZE
from ridgeline.ops.nvfp4 import api, portable
from ridgeline.ops.nvfp4.calls import SCALE_DTYPE, QuantizeCall
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor
from ridgeline.quantization import gptq

_EXPERT_VALUES = 2**27  # of weights and second moments at a time
_GPU_SEARCH_VALUES = 2**23


def checked_rotation(name: str, rotation: int | None) -> int | None:
    """Checkpoints know Hadamard's matrix by name only for powers of two."""
    if (rotation := as_size(name, rotation)) is not None and rotation & rotation - 1:
        raise ValueError(f"{name} is {rotation}, expected a power of two")
    return rotation


def _storable(scale: Tensor) -> Tensor:
    """Checkpoints store the reciprocal. This moves a global scale by at most a rounding, to one that survives that."""
    return scale.reciprocal().reciprocal()


@dataclass(frozen=True)
class Rounding:
    """The options of `quantize_model`. Weights go to `device` for a moment, and results return to where those lay."""

    search: bool
    rotation: int | None
    share_scales: bool
    device: torch.device | str | None

    def block(self, width: int) -> int | None:
        return None if self.rotation is None else math.gcd(self.rotation, width, LARGEST_SIZE)

    def rotated(self, rows: Tensor) -> Tensor:
        if self.rotation is None:
            return rows
        with torch.autocast(rows.device.type, enabled=False):
            return hadamard(rows.float(), block_size=self.block(rows.shape[1]))

    def _placed(self, dense: Tensor) -> Tensor:
        return dense.detach().to(dense.device if self.device is None else self.device)

    def global_scale(self, group: Sequence[Tensor]) -> Tensor:
        """Return the one that `quantize` would choose for these weights as one matrix, on the CPU."""
        peaks = [portable.peak_of(self.rotated(self._placed(w)) if self.rotation else w.detach()).cpu() for w in group]
        return portable.global_scale_for(torch.stack(peaks).max(), self.search)

    def _calibrated(self, w: Tensor, scale: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes and scales of `(matrices, N, K)`. `scale` is one for each row."""
        moments = moments.to(w.device)
        with torch.autocast(w.device.type, enabled=False):
            feedback = gptq.feedback(moments) if moments.dim() == 3 else None
            importance = moments if feedback is None else feedback.importance
            del moments
            call = QuantizeCall(w, scale, self.search)
            codes, scales = portable.quantize(call, importance, _GPU_SEARCH_VALUES if w.is_cuda else 0)
            if feedback is not None:
                codes = gptq.codes(w, scales.view(SCALE_DTYPE).float().mul_(scale[..., None]), feedback)
        return codes, scales

    def layer(self, dense: Tensor, shared: Tensor | None, moments: Callable[[], Tensor] | None = None) -> NVFP4Tensor:
        w = self._placed(dense)
        if moments is None:
            scale = None if shared is None else shared.to(w.device)
            found = api.quantize(w, search=self.search, global_scale=scale, rotation=self.block(w.shape[1]))
            return NVFP4Tensor(found.codes, found.scales, _storable(found.global_scale)).to(dense.device)
        scale = _storable(self.global_scale([w]) if shared is None else shared).to(w.device)
        codes, scales = self._calibrated(self.rotated(w)[None], scale.expand(1, len(w)), moments())
        return NVFP4Tensor(codes[0], scales[0], scale).to(dense.device)

    def experts(
        self, dense: Mapping[str, Tensor], moments: Callable[[range], Tensor] | None = None
    ) -> dict[str, NVFP4Tensor]:
        """`dense` are stacked matrices that have the same inputs. Each expert gets a global scale of its own."""
        first = next(iter(dense.values()))
        count, outputs, width = first.shape
        step = max(_EXPERT_VALUES // max((len(dense) * outputs + (width if moments else 0)) * width, 1), 1)
        chunks: list[Any] = []
        for start in range(0, count, step):
            w = torch.stack([self._placed(each[start : start + step]) for each in dense.values()], 1)
            peaks = torch.maximum(w.amax((2, 3)), -w.amin((2, 3))).float()
            peaks = peaks.amax(1, keepdim=True).expand_as(peaks) if self.share_scales else peaks
            scale = _storable(portable.global_scale_for(peaks, self.search))
            w, of_rows = w.flatten(1, 2), scale.repeat_interleave(outputs, 1)
            if moments is None:
                found = api.quantize(w, search=self.search, global_scale=of_rows)
                parts = found.codes, found.scales.view(torch.uint8)
            else:
                parts = self._calibrated(w, of_rows, moments(range(start, start + len(w))))
            split = [part.unflatten(1, (len(dense), outputs)) for part in parts]
            chunks.append([part.to(first.device) for part in (*split, scale)])
        results = {}
        for i, layer in enumerate(dense):
            codes, scales, scale = (torch.cat([part[:, i] for part in parts]) for parts in zip(*chunks, strict=True))
            results[layer] = NVFP4Tensor(codes, scales, scale[:, None].expand(count, outputs))
        return results
