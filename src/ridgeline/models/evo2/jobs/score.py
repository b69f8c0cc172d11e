"""Score the records of a FASTA file: a table, and on request a track and a plot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.io import outputs, tables
from ridgeline.io.sequences import Fasta
from ridgeline.models.evo2 import passes, scoring, tokens
from ridgeline.models.evo2.api import Evo2
from ridgeline.models.evo2.jobs.plot import Plot
from ridgeline.models.evo2.jobs.runner import Result, Unit, grouped

_HEADER = ("name", "length", "sum", "mean", "note")


class _Piece(NamedTuple):
    """One window of one strand."""

    bases: bytes
    repeated: int  # of its terms, which the window before it has scored


def _track(strands: list[Tensor]) -> tuple[int, Tensor]:
    """Return the first base that has a value, and the values. A strand says nothing of the base that it starts with."""
    if len(strands) == 1:
        return 1, strands[0]
    forward, reverse = strands[0], strands[1].flip(0)
    return 0, torch.cat([reverse[:1], (forward[:-1] + reverse[1:]) / 2, forward[-1:]])


class ScoreJob:
    def __init__(
        self,
        sequences: Path,
        table: Path | None,
        *,
        track: Path | None = None,
        plot: Path | None = None,
        both_strands: bool = False,
        overlap: int | None = None,
    ) -> None:
        if plot:
            outputs.check_image(plot)
        self.fasta, self.inputs, self.outputs = Fasta(sequences), [sequences], [table, track, plot]
        self._strands, self._overlap, self._per_base = 2 if both_strands else 1, overlap, bool(track or plot)
        self.notices = self.fasta.notices
        if track:
            name, count = Counter(entry.name for entry in self.fasta.entries).most_common(1)[0]
            if count > 1:
                raise ValueError(f"{count} records of {sequences} are named {name}, which a track cannot tell apart")

    def _windows(self, length: int) -> list[scoring.Window]:
        return scoring.windows(length, self._context, self._overlap) if length > 1 else []

    def prepare(self, model: Evo2) -> tuple[dict[str, Any], int]:
        self._context = model.config.context
        for name, length, _ in self.fasta.entries:
            if self._overlap is None and length > self._context:
                raise ValueError(
                    f"{name} has {length:,} bases, and the model was trained on {self._context:,}; "
                    "add --overlap N to score it in windows that overlap by N bases"
                )
        bases = sum(each.stop - each.start for entry in self.fasta.entries for each in self._windows(entry.length))
        options = {"both_strands": self._strands == 2, "overlap": self._overlap, "per_base": self._per_base}
        return {"command": "score", **options}, self._strands * bases

    def _pieces(self) -> Iterator[_Piece]:
        for record in self.fasta:
            for is_reverse in range(self._strands):
                strand = tokens.reverse_complement(record.bases) if is_reverse else record.bases
                yield from (
                    _Piece(strand[start:stop], repeated) for start, stop, repeated in self._windows(len(strand))
                )

    def _compute(self, model: Evo2, pieces: list[_Piece], size: int, progress: passes.Progress) -> Result:
        found = scoring.within_the_context(model, [piece.bases for piece in pieces], size, progress)
        new = [terms[piece.repeated :] for piece, terms in zip(pieces, found, strict=True)]
        terms, counts = torch.cat(new).cpu(), list(map(len, new))
        sums = torch.stack([own.sum(dtype=torch.float64) for own in terms.split(counts)])
        return {"sums": sums} | ({"terms": terms, "counts": torch.tensor(counts)} if self._per_base else {})

    def units(self, model: Evo2, chunk_size: int) -> Iterator[Unit]:
        for bases, pieces in grouped(self._pieces(), lambda piece: len(piece.bases), chunk_size):
            yield Unit(bases, partial(self._compute, model, pieces, chunk_size))

    def _by_piece(self, results: Iterator[Result]) -> Iterator[tuple[float, Any]]:
        for result in results:
            sums = result["sums"].tolist()
            terms = result["terms"].split(result["counts"].tolist()) if self._per_base else [None] * len(sums)
            yield from zip(sums, terms, strict=True)

    def write(self, description: dict[str, Any], results: Iterator[Result]) -> str:
        (table, track, image), pieces, plot = self.outputs, self._by_piece(results), Plot()
        rows: list[tuple[object, ...]] = []
        with ExitStack() as files:
            if track_file := track and files.enter_context(outputs.text_file(track)):
                tables.write_comment(track_file, description)
            for name, length, _ in self.fasta.entries:
                if not (count := len(self._windows(length))):
                    rows.append((name, length, None, None, "too short: a score needs two bases"))
                    continue
                strands = [list(islice(pieces, count)) for _ in range(self._strands)]
                total = sum(own for strand in strands for own, _ in strand) / self._strands
                rows.append((name, length, total, total / (length - 1), ""))
                if self._per_base:
                    start, values = _track([torch.cat([terms for _, terms in strand]) for strand in strands])
                    if image:
                        plot.add(name, start, values)
                    if track_file:
                        tables.write_track(track_file, name, start, values)
        if image:
            plot.save(image, description["model"])
        tables.write_table(table, description, _HEADER, rows)
        return f"scored {sum(not row[-1] for row in rows):,} of {len(rows):,} records"
