"""The model that a command's options ask for."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ridgeline.distributed import work_queue
from ridgeline.models.evo2.api import Evo2

RANDOM = "random:"
_SAMPLED_VALUES = 1021  # of each tensor. A prime, so that they do not all lie in a few columns.


def _fingerprint(model: Evo2) -> str:
    """Hash the configuration and a sample of every tensor, which tells a fine-tuned model from its base at once."""
    digest = hashlib.sha256(json.dumps(asdict(model.config)).encode())
    for tensor in model.state_dict().values():
        sample = tensor.flatten()[:: max(tensor.numel() // _SAMPLED_VALUES, 1)]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class ModelChoice:
    source: str
    config: str | None = None
    device: str | None = None
    dtype: torch.dtype | None = None
    fp8: str = "auto"
    chunk_size: int | None = None

    @property
    def is_random(self) -> bool:
        return self.source.startswith(RANDOM)

    def files(self) -> list[Path]:
        """Return those that an output must not replace."""
        source = Path(self.source).expanduser()
        own = [*source.glob("model*.safetensors*"), source / "config.json"] if source.is_dir() else [source]
        return [path for path in (*own, Path(self.config or "").expanduser()) if path.is_file()]

    def load(self) -> Evo2:
        device: torch.device | str | None = self.device
        if device in (None, "cuda") and (gpu := work_queue.own_gpu()):
            torch.cuda.set_device(device := gpu)
        if not self.is_random:
            return Evo2.from_pretrained(self.source, config=self.config, device=device, dtype=self.dtype, fp8=self.fp8)
        if self.config is not None:
            raise ValueError(f"--config is for Arc's .pt files; for random weights, use --model {RANDOM}{self.config}")
        return Evo2.random(self.source.removeprefix(RANDOM), device=device, dtype=self.dtype, fp8=self.fp8)

    def describe(self, model: Evo2) -> dict[str, Any]:
        dtype = str(model.embedding_layer.weight.dtype).removeprefix("torch.")
        found = {"model": self.source, "config": self.config, "weights": _fingerprint(model)}
        return found | {"device": model.device.type, "dtype": dtype, "fp8": self.fp8}
