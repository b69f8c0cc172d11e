"""Embed the records of a FASTA file, into one safetensors file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ridgeline.io import checkpoints, outputs
from ridgeline.io.sequences import Fasta
from ridgeline.models.evo2 import embeddings
from ridgeline.models.evo2.api import Evo2
from ridgeline.models.evo2.jobs.runner import Result, Unit, grouped

_MOST_NAME_BYTES = 9 * 10**7  # safetensors refuses a header of more than 100 MB


class EmbedJob:
    def __init__(self, sequences: Path, out: Path, layers: Sequence[str], *, pool: str = "mean") -> None:
        if out.suffix.lower() != ".safetensors":
            raise ValueError(f"embeddings are written as safetensors, so {out} must end in .safetensors")
        self.fasta, self.inputs, self._out = Fasta(sequences), [sequences], out
        self.outputs: list[Path | None] = [out]
        self.notices, self._layers, self._pool = self.fasta.notices, list(dict.fromkeys(layers)), pool
        self._names = [entry.name for entry in self.fasta.entries]
        if len(json.dumps(json.dumps(self._names))) > _MOST_NAME_BYTES:  # the header quotes this JSON again
            raise ValueError(f"the names in {sequences} take more than {_MOST_NAME_BYTES:,} bytes; split the file")

    def prepare(self, model: Evo2) -> tuple[dict[str, Any], int]:
        embeddings.named_modules(model, self._layers)
        for name, length, _ in self.fasta.entries:
            if not 0 < length <= model.config.context:
                raise ValueError(f"{name} has {length:,} bases, and the model takes from 1 to {model.config.context:,}")
        options = {"command": "embed", "layers": self._layers, "pool": self._pool}
        return options, sum(entry.length for entry in self.fasta.entries)

    def units(self, model: Evo2, chunk_size: int) -> Iterator[Unit]:
        for bases, group in grouped((record.bases for record in self.fasta), len, chunk_size):
            yield Unit(bases, partial(embeddings.embed, model, group, self._layers, self._pool, chunk_size))

    def write(self, description: dict[str, Any], results: Iterator[Result]) -> str:
        whole: dict[str, Tensor] = {}
        start = 0
        for result in results:
            for layer, rows in result.items():
                if layer not in whole:
                    whole[layer] = rows.new_empty(len(self._names), rows.shape[1])
                whole[layer][start : start + len(rows)] = rows
            start += len(result[self._layers[0]])
        # One key, since safetensors writes several in a random order.
        metadata = {"ridgeline": json.dumps(description | {"names": self._names})}
        with outputs.replacing(self._out) as draft:
            checkpoints.write_safetensors(whole, draft, metadata)
        return f"embedded {start:,} of {len(self._names):,} records"
