"""Continue the records of a FASTA file, into another."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ridgeline.generation import Sampling
from ridgeline.io import outputs, sequences
from ridgeline.io.sequences import Fasta
from ridgeline.models.evo2 import generation, passes
from ridgeline.models.evo2.api import Evo2
from ridgeline.models.evo2.jobs.runner import CHUNKS_A_UNIT, Result, Unit
from ridgeline.runtime.checks import integer

_MOST_ROWS = 64  # of a batch. More would gain little, since their keys and values outweigh the weights.
_SEED_BYTES = 8
_IN_TITLES = ("format", "model", "weights", "fp8", "rounded_to", "seed", "temperature", "top_k", "top_p", "alphabet")


class GenerateJob:
    def __init__(
        self,
        prompts: Path,
        out: Path | None,
        length: int,
        sampling: Sampling,
        *,
        samples: int = 1,
        seed: int = 0,
        alphabet: str = "ACGT",
        with_prompt: bool = False,
    ) -> None:
        self._length, self._samples = integer("--length", length, 1), integer("--samples", samples, 1)
        if not (alphabet.isascii() and alphabet.isalpha()):
            raise ValueError(f"--alphabet is {alphabet!r}, expected letters, such as ACGT")
        self._sampling, self._seed, self._alphabet, self._with_prompt = sampling, seed, alphabet, with_prompt
        self.fasta, self.inputs, self.outputs = Fasta(prompts, allows_tags=True), [prompts], [out]
        self.notices = self.fasta.notices
        for name, found, _ in self.fasta.entries:
            if not found:
                raise ValueError(f"{name} is empty, and a prompt needs a base or a taxonomy tag")

    def prepare(self, model: Evo2) -> tuple[dict[str, Any], int]:
        for name, length, _ in self.fasta.entries:
            generation.require_room(model.config.context, name, length, self._length)
        options = {"command": "generate", "length": self._length, "samples": self._samples, "seed": self._seed}
        options |= {name: getattr(self._sampling, name) for name in ("temperature", "top_k", "top_p")}
        return options | {"alphabet": self._alphabet}, len(self.fasta.entries) * self._samples * self._length

    def _batches(self, most_tokens: int) -> Iterator[list[bytes]]:
        """Each row of a batch has room for the longest."""
        batch, longest = list[bytes](), 0
        for record in self.fasta:
            prompt = record.tag + record.bases
            for _ in range(self._samples):
                longest = max(longest, len(prompt))
                if len(batch) == _MOST_ROWS or (batch and (len(batch) + 1) * (longest + self._length) > most_tokens):
                    yield batch
                    batch, longest = [], len(prompt)
                batch.append(prompt)
        yield batch

    def _compute(self, model: Evo2, number: int, prompts: list[Any], size: int, progress: passes.Progress) -> Result:
        # Each batch has its own seed, so that it does not matter which were drawn before it, or where.
        seed = int.from_bytes(hashlib.sha256(f"{self._seed} {number}".encode()).digest()[:_SEED_BYTES], "little")
        options = (self._sampling, seed, self._alphabet, lambda bases: progress(len(bases)))
        drawn, log_probs = generation.run(model, generation.request(model, prompts, self._length, *options), size)
        return {"bases": torch.stack(drawn).byte(), "means": torch.stack(log_probs).double().mean(1)}

    def units(self, model: Evo2, chunk_size: int) -> Iterator[Unit]:
        for number, batch in enumerate(self._batches(CHUNKS_A_UNIT * chunk_size)):
            yield Unit(len(batch) * self._length, partial(self._compute, model, number, batch, chunk_size))

    def write(self, description: dict[str, Any], results: Iterator[Result]) -> str:
        rows = (row for result in results for row in zip(result["bases"], result["means"].tolist(), strict=True))
        origin = {key: description[key] for key in _IN_TITLES if key in description}
        with outputs.text_file(self.outputs[0]) as file:
            for record in self.fasta:
                start = record.bases if self._with_prompt else b""
                for sample in range(1, self._samples + 1):
                    new, mean = next(rows)
                    name = record.name if self._samples == 1 else f"{record.name}.{sample}"
                    facts = json.dumps({"mean": round(mean, 6), "prompt_bases": len(start)} | origin)
                    sequences.write(file, f"{name} {facts}", start + bytes(new.tolist()))
        return f"generated {len(self.fasta.entries) * self._samples:,} sequences of {self._length:,} bases"
