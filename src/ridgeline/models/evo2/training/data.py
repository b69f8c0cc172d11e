"""Cut records into windows, and deal those out to steps. Neither the ranks nor a restart changes a step's windows."""

from __future__ import annotations

import hashlib
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice, pairwise, product
from pathlib import Path
from typing import NamedTuple

from ridgeline.io import sequences
from ridgeline.models.evo2 import passes, tokens
from ridgeline.models.evo2.training.options import Training

_MOST_BASES = 2**35  # each rank holds them all, a byte each
_VALIDATION_ROWS = 64


class Window(NamedTuple):
    record: bytes  # with its letter case
    start: int
    stop: int
    is_reverse: bool = False

    @property
    def length(self) -> int:
        return self.stop - self.start

    def bases(self) -> bytes:
        own = self.record[self.start : self.stop]
        return tokens.reverse_complement(own) if self.is_reverse else own

    def weight(self, repeat_weight: float) -> float:
        """Return the sum of its terms' weights. A first base has no term, and an ambiguous one no weight."""
        start, stop = (self.start, self.stop - 1) if self.is_reverse else (self.start + 1, self.stop)
        plain, masked = (sum(self.record.count(base, start, stop) for base in case) for case in (b"ACGT", b"acgt"))
        return plain + repeat_weight * masked


def _read(path: Path, notices: list[str]) -> list[bytes]:
    records, total = [], 0
    for record in sequences.read(path, keeps_case=True):
        if (total := total + len(record.bases)) > _MOST_BASES:
            raise ValueError(f"{path} has more than {_MOST_BASES:,} bases, which would all have to be in memory")
        if record.is_rna and not any("RNA" in notice for notice in notices):
            notices.append(f"{path} holds RNA; each U is read as T")
        records.append(record.bases)
    return records


def _held_out(records: list[bytes], options: Training) -> tuple[list[bytes], list[bytes]]:
    """Return the records to train on, and the others. Copies of a record stay on one side."""
    keys = [hashlib.sha256(record.upper()).digest() for record in records]
    distinct = list(dict.fromkeys(key for key, record in zip(keys, records, strict=True) if len(record) > 1))
    if len(distinct) < 2:
        whole = max(records, key=len)
        cut = max(len(whole) - max(math.ceil(options.held_out * len(whole)), 2), 0)
        return [whole[:cut]], [whole[cut:]]
    size = min(math.ceil(options.held_out * len(distinct)), len(distinct) - 1)
    chosen, sides = set(random.Random(options.seed).sample(distinct, size)), (list[bytes](), list[bytes]())
    for key, record in zip(keys, records, strict=True):
        sides[key in chosen].append(record)
    return sides


def _windows(records: list[bytes], options: Training, rng: random.Random | None) -> list[Window]:
    """For training, cuts fall anew in each epoch, or a model would learn its windows by where they start."""
    found, length = [], options.length
    for record, is_reverse in product(records, (False, True) if rng and options.both_strands else (False,)):
        first = rng.randint(2, length) if rng and len(record) > length else length
        bounds = [0, *range(first, len(record), length), len(record)]
        found += [Window(record, start, stop, is_reverse) for start, stop in pairwise(bounds)]
    return [window for window in found if window.weight(options.repeat_weight) > 0]


def packed(windows: Iterable[Window], most: int) -> Iterator[list[Window]]:
    return (group for _, group in passes.grouped(windows, lambda window: window.length, most))


def _digest(*parts: Sequence[bytes]) -> str:
    digest = hashlib.sha256()
    for records in parts:
        digest.update(hashlib.sha256(b"".join(hashlib.sha256(record).digest() for record in records)).digest())
    return digest.hexdigest()


class Data:
    def __init__(self, path: Path, validation: Path | None, options: Training) -> None:
        self._options, self.notices = options, list[str]()
        records = _read(path, self.notices)
        own, others = _held_out(records, options) if validation is None else (records, _read(validation, self.notices))
        self.digest, self._records = _digest(own, others), own
        rng, held_out = random.Random(options.seed), _windows(others, options, None)
        if next(self._rows(0), None) is None:
            raise ValueError(f"{path} leaves no A, C, G or T with any weight to train on")
        if not held_out:
            raise ValueError(f"{validation or path} leaves no A, C, G or T with any weight to hold out")
        self.validation = list(
            chain(*islice(packed(rng.sample(held_out, len(held_out)), options.length), _VALIDATION_ROWS))
        )
        rows = (row for epoch in range(options.epochs or 1) for row in self._rows(epoch))
        self.steps = options.steps or math.ceil(sum(1 for _ in rows) / options.batch_size)
        bases = [sum(map(len, each)) for each in (own, others)]
        self.notices.append(f"training on {bases[0]:,} bases, with {bases[1]:,} held out")

    def _rows(self, epoch: int) -> Iterator[list[Window]]:
        rng = random.Random(f"{self._options.seed} {epoch}")
        rng.shuffle(windows := _windows(self._records, self._options, rng))
        return packed(windows, self._options.length)

    def batches(self) -> Iterator[list[Window]]:
        """Yield each step's windows."""
        rows = (row for epoch in count() for row in self._rows(epoch))
        return (list(chain(*islice(rows, self._options.batch_size))) for _ in range(self.steps))
