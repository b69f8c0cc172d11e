"""Read and write DNA as FASTA with Biopython, one record at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple, TextIO

from ridgeline.io import text
from ridgeline.io.extras import require

_BASES = b"ACGTURYSWKMBDHVN"  # IUPAC's
_AS_DNA = bytes.maketrans(b"Uu", b"Tt")
_COMMENTS = (";", "#")


class Record(NamedTuple):
    name: str
    bases: bytes  # with T for U, and in upper case unless that was not wanted
    is_rna: bool
    tag: bytes = b""  # a prompt's taxonomy tag as it was written, with its bars


class Entry(NamedTuple):
    name: str
    length: int  # with the tag
    digest: bytes


def _without_tags(path: Path, lines: Iterator[str], tags: dict[int, bytes]) -> Iterator[str]:
    """Put the tags aside by their records' numbers, since Biopython would drop their spaces."""
    number, follows_title = 0, False
    for line in lines:
        is_title = line.startswith(">")
        number += is_title
        if follows_title and line.startswith("|"):
            tag, bar, bases = line[1:].partition("|")
            if not bar or not tag.isascii() or bases.startswith(">"):
                raise ValueError(f"{path}: the tag of record {number} must be ASCII, and end with | on its first line")
            tags[number] = f"|{tag}|".encode()
            yield from filter(None, [bases])
        else:
            yield line
        follows_title = is_title


def read(path: Path, allows_tags: bool = False, keeps_case: bool = False) -> Iterator[Record]:
    """Yield the records. A name is the first word of its title."""
    lines = (line for raw in text.lines(path) if (line := raw.strip()) and not line.startswith(_COMMENTS))
    if not (first := next(lines, "")).startswith(">"):  # Biopython would skip such text in silence
        raise ValueError(f"{path} is not FASTA: it does not start with a '>' line")
    parse = require("Bio.SeqIO.FastaIO", "evo2").SimpleFastaParser
    tags: dict[int, bytes] = {}
    whole = _without_tags(path, chain([first], lines), tags) if allows_tags else chain([first], lines)
    for number, (title, letters) in enumerate(parse(whole), 1):
        name = title.split()[0] if title.strip() else f"record-{number}"
        written = "".join(letters.split()).encode()
        bases = written.upper()
        if others := bases.translate(None, _BASES):
            at = bases.index(others[0])  # all before it are bases, so it counts letters too
            letter = bases[at : at + 4].decode(errors="replace")[0]
            raise ValueError(f"{path}: {name} has {letter!r} at position {at + 1:,}, which is no base of DNA or RNA")
        yield Record(name, (written if keeps_case else bases).translate(_AS_DNA), b"U" in bases, tags.pop(number, b""))


def write(file: TextIO, title: str, bases: bytes) -> None:
    record = require("Bio.SeqRecord", "evo2").SeqRecord(require("Bio.Seq", "evo2").Seq(bases), title, description="")
    file.write(record.format("fasta"))


def _entry(record: Record) -> Entry:
    whole = record.tag + record.bases
    return Entry(record.name, len(whole), hashlib.sha256(whole).digest())


class Fasta:
    """A file that has been checked to its end, so that a long job does not fail on its last record."""

    def __init__(
        self, path: Path, inspect: Callable[[int, Record], None] | None = None, allows_tags: bool = False
    ) -> None:
        """`inspect` is shown each record with its number, which saves reading the file once more."""
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is no regular file, and the sequences are read twice; save them to one")
        self.path, self._allows_tags, has_rna = path, allows_tags, False
        self.entries: list[Entry] = []
        for number, record in enumerate(read(path, allows_tags)):
            self.entries.append(_entry(record))
            has_rna |= record.is_rna
            if inspect:
                inspect(number, record)
        self.notices = [f"{path} holds RNA; each U is read as T"] if has_rna else []

    def __iter__(self) -> Iterator[Record]:
        for entry, record in zip_longest(self.entries, read(self.path, self._allows_tags)):
            if record is None or entry != _entry(record):
                raise ValueError(f"{self.path} has changed while it was in use")
            yield record

    def digest(self) -> str:
        """Return the SHA-256 of the names and the bases, which does not depend on how they were saved."""
        whole = hashlib.sha256()
        for entry in self.entries:
            whole.update(f">{entry.name}\n".encode() + entry.digest)
        return whole.hexdigest()
