"""Read DNA from FASTA with Biopython, one record at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from ridgeline.io import text
from ridgeline.io.extras import require

_BASES = b"ACGTURYSWKMBDHVN"  # IUPAC's
_COMMENTS = (";", "#")


class Record(NamedTuple):
    name: str
    bases: bytes  # in upper case, with T for U
    is_rna: bool


class Entry(NamedTuple):
    name: str
    length: int
    digest: bytes


def read(path: Path) -> Iterator[Record]:
    """Yield the records. A name is the first word of its title."""
    lines = (line for raw in text.lines(path) if (line := raw.strip()) and not line.startswith(_COMMENTS))
    if not (first := next(lines, "")).startswith(">"):  # Biopython would skip such text in silence
        raise ValueError(f"{path} is not FASTA: it does not start with a '>' line")
    parse = require("Bio.SeqIO.FastaIO", "evo2").SimpleFastaParser
    for number, (title, letters) in enumerate(parse(chain([first], lines)), 1):
        name = title.split()[0] if title.strip() else f"record-{number}"
        bases = "".join(letters.split()).encode().upper()
        if others := bases.translate(None, _BASES):
            at = bases.index(others[0])  # all before it are bases, so it counts letters too
            letter = bases[at : at + 4].decode(errors="replace")[0]
            raise ValueError(f"{path}: {name} has {letter!r} at position {at + 1:,}, which is no base of DNA or RNA")
        yield Record(name, bases.replace(b"U", b"T"), b"U" in bases)


def _entry(record: Record) -> Entry:
    return Entry(record.name, len(record.bases), hashlib.sha256(record.bases).digest())


class Fasta:
    """A file that has been checked to its end, so that a long job does not fail on its last record."""

    def __init__(self, path: Path, inspect: Callable[[int, Record], None] | None = None) -> None:
        """`inspect` is shown each record with its number, which saves reading the file once more."""
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is no regular file, and the sequences are read twice; save them to one")
        self.path, has_rna = path, False
        self.entries: list[Entry] = []
        for number, record in enumerate(read(path)):
            self.entries.append(_entry(record))
            has_rna |= record.is_rna
            if inspect:
                inspect(number, record)
        self.notices = [f"{path} holds RNA; each U is read as T"] if has_rna else []

    def __iter__(self) -> Iterator[Record]:
        for entry, record in zip_longest(self.entries, read(self.path)):
            if record is None or entry != _entry(record):
                raise ValueError(f"{self.path} has changed while it was in use")
            yield record

    def digest(self) -> str:
        """Return the SHA-256 of the names and the bases, which does not depend on how they were saved."""
        whole = hashlib.sha256()
        for entry in self.entries:
            whole.update(f">{entry.name}\n".encode() + entry.digest)
        return whole.hexdigest()
