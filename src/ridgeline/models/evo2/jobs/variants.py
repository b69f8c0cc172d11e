"""Score a file of variants against a genome, which is in memory one contig at a time."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ridgeline.io import tables, variants
from ridgeline.io.sequences import Fasta, Record
from ridgeline.models.evo2 import passes
from ridgeline.models.evo2 import variants as effects
from ridgeline.models.evo2.api import Evo2
from ridgeline.models.evo2.jobs.runner import Result, Unit, grouped
from ridgeline.runtime.checks import integer

_HEADER = ("chrom", "pos", "ref", "alt", "delta", "note")
_BASES_SHOWN = 20


class _Candidate(NamedTuple):
    """A contig that some rows may mean."""

    number: int
    name: str
    faults: dict[int, str]  # by row


class VariantsJob:
    def __init__(self, genome: Path, calls: Path, table: Path | None, *, window: int = 8192) -> None:
        self.inputs, self.outputs = [genome, calls], [table]
        self._window, self._variants = integer("window", window, 2), variants.read(calls)
        self._notes = [variant.note for variant in self._variants]
        self._rows: dict[int, list[int]] = defaultdict(list)  # those that can be scored, by the number of their contig
        self._read_genome(genome)
        self.notices = list(self.fasta.notices)
        if any("U" in variant.ref + variant.alt for variant in self._variants if not variant.note):
            self.notices.append(f"{calls} holds RNA; each U is read as T")
        if noted := [row for row, note in enumerate(self._notes) if note]:
            first = f"{self._variants[noted[0]].chrom}:{self._variants[noted[0]].pos}, {self._notes[noted[0]]}"
            self.notices.append(
                f"{len(noted):,} of {len(self._notes):,} alleles cannot be scored; the first is {first}"
            )

    def _read_genome(self, path: Path) -> None:
        wanted: dict[str, list[int]] = defaultdict(list)
        for row, variant in enumerate(self._variants):
            if not variant.note:
                wanted[variants.contig_key(variant.chrom)].append(row)
        candidates: dict[str, list[_Candidate]] = defaultdict(list)

        def check(number: int, contig: Record) -> None:
            if (key := variants.contig_key(contig.name)) in wanted:
                faults = {row: fault for row in wanted[key] if (fault := self._fault(row, contig.bases))}
                candidates[key].append(_Candidate(number, contig.name, faults))

        self.fasta = Fasta(path, check)
        for key, rows in wanted.items():
            for row in rows:
                found = [each for each in candidates[key] if each.name == self._variants[row].chrom] or candidates[key]
                if len(found) != 1:
                    self._notes[row] = f"the genome has {'several contigs' if found else 'no contig'} of this name"
                elif row in found[0].faults:
                    self._notes[row] = found[0].faults[row]
                else:
                    self._rows[found[0].number].append(row)

    def _call(self, row: int) -> tuple[int, str, str]:
        _, pos, ref, alt, _ = self._variants[row]
        return int(pos), ref.replace("U", "T"), alt.replace("U", "T")

    def _position(self, row: int) -> int:
        return int(self._variants[row].pos)

    def _fault(self, row: int, contig: bytes) -> str:
        (pos, ref, alt), reach = self._call(row), effects.reach_of(self._window)
        if pos - 1 + len(ref) > len(contig):
            return f"beyond the end of the contig, which has {len(contig)} bases"
        if (found := contig[pos - 1 : pos - 1 + len(ref)].decode()) != ref:
            return f"wrong REF: the genome has {found[:_BASES_SHOWN]}{'...' if len(found) > _BASES_SHOWN else ''}"
        if max(len(ref), len(alt)) > reach:
            return f"an allele is longer than the {reach} bases that follow a site; widen --window"
        length = min(pos - 1, self._window // 2) + min(len(contig) - pos + 1, reach)
        return "too short: a score needs two bases" if min(length, length - len(ref) + len(alt)) < 2 else ""

    def _bases(self, rows: list[int], contig_length: int) -> int:
        """Count a whole window for each allele, though the alleles of a site share much of theirs."""
        return len(rows) * min(self._window, contig_length)

    def prepare(self, model: Evo2) -> tuple[dict[str, Any], int]:
        effects.require_window(model, self._window)
        digest = hashlib.sha256()
        for variant in self._variants:
            digest.update(repr(tuple(variant)).encode())
        bases = sum(self._bases(rows, self.fasta.entries[number].length) for number, rows in self._rows.items())
        return {"command": "variants", "window": self._window, "variants": digest.hexdigest()}, bases

    def _compute(
        self, model: Evo2, contig: bytes, sites: list[list[int]], size: int, progress: passes.Progress
    ) -> Result:
        deltas = []
        for rows in sites:
            deltas.append(effects.score(model, contig, map(self._call, rows), self._window, size))
            progress(self._bases(rows, len(contig)))
        return {"rows": torch.tensor([row for rows in sites for row in rows]), "deltas": torch.cat(deltas)}

    def units(self, model: Evo2, chunk_size: int) -> Iterator[Unit]:
        for number, contig in enumerate(islice(self.fasta, max(self._rows, default=-1) + 1)):
            in_order = sorted(self._rows.get(number, ()), key=self._position)
            sites = (list(rows) for _, rows in groupby(in_order, self._position))
            for bases, group in grouped(sites, partial(self._bases, contig_length=len(contig.bases)), chunk_size):
                yield Unit(bases, partial(self._compute, model, contig.bases, group, chunk_size))

    def write(self, description: dict[str, Any], results: Iterator[Result]) -> str:
        deltas: dict[int, float] = {}
        for result in results:
            deltas.update(zip(result["rows"].tolist(), result["deltas"].tolist(), strict=True))
        rows = ((*self._variants[row][:4], None if note else deltas[row], note) for row, note in enumerate(self._notes))
        tables.write_table(self.outputs[0], description, _HEADER, rows)
        return f"scored {len(deltas):,} of {len(self._notes):,} alleles"
