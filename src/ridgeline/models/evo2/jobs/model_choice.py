"""The model that a command's options ask for."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ridgeline.distributed import work_queue
from ridgeline.models.evo2 import adapter_files, compression, weights
from ridgeline.models.evo2.api import RANDOM, Evo2


def _fingerprint(model: Evo2) -> str:
    """Hash the configuration and a sample of every tensor, which tells a fine-tuned model from its base at once."""
    digest = hashlib.sha256(json.dumps(asdict(model.config)).encode())
    for tensor in model.state_dict().values():
        digest.update(weights.sample(tensor).float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def own_device(name: str | None) -> torch.device | str | None:
    """Under torchrun each rank has a GPU of its own."""
    if name in (None, "cuda") and (gpu := work_queue.own_gpu()):
        torch.cuda.set_device(gpu)
        return gpu
    return name


@dataclass(frozen=True)
class ModelChoice:
    source: str
    config: str | None = None
    device: str | None = None
    dtype: torch.dtype | None = None
    fp8: str = "auto"
    chunk_size: int | None = None
    weights: str | None = None
    base: str | None = None

    @property
    def is_random(self) -> bool:
        return self.source.startswith(RANDOM)

    def _under_adapters(self) -> adapter_files.Base | None:
        return adapter_files.read_base(path) if (path := Path(self.source).expanduser()).is_dir() else None

    @property
    def has_adapters(self) -> bool:
        return self._under_adapters() is not None

    def origin(self) -> str | None:
        """Return the model that this one was made from, as far as that is known."""
        under = self._under_adapters()
        return self.base or (under.source if under else None if self.is_random else self.source)

    def files(self) -> list[Path]:
        """Return those that an output must not replace."""
        found = [Path(self.config or "").expanduser()]
        for source in [Path(name).expanduser() for name in (self.source, self.origin()) if name]:
            found += (
                [*source.glob("*model*.safetensors*"), *source.glob("*config.json")] if source.is_dir() else [source]
            )
        return [path for path in found if path.is_file()]

    def load(self) -> Evo2:
        options = {"device": own_device(self.device), "dtype": self.dtype, "fp8": self.fp8, "weights": self.weights}
        return Evo2._named(self.source, self.config, self.base, **options)

    def describe(self, model: Evo2) -> dict[str, Any]:
        dtype = str(model.embedding_layer.weight.dtype).removeprefix("torch.")
        found = {"model": self.source, "config": self.config, "weights": _fingerprint(model)}
        found |= {"device": model.device.type, "dtype": dtype, "fp8": self.fp8}
        return found | ({"rounded_to": kind} if (kind := compression.kind_of(model)) and self.fp8 == "auto" else {})
