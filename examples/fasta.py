"""Read DNA from FASTA with Biopython, however the file was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from Bio.SeqIO.FastaIO import SimpleFastaParser

GZIP_MAGIC = b"\x1f\x8b"
NOT_A_BASE = re.compile("[^ACGTURYSWKMBDHVN]")  # the IUPAC codes


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        if data.startswith(GZIP_MAGIC):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def read(path: Path) -> list[tuple[str, str]]:
    """Return each record's name and its bases in upper case. Anything else raises `ValueError`."""
    stripped = (line.strip("\ufeff \t\n\xa0\x1a") for line in io.StringIO(_text(path), newline=None))
    lines = [line for line in stripped if line and not line.startswith((";", "#"))]
    if not lines or not lines[0].startswith(">"):  # Biopython would skip such text in silence
        raise ValueError(f"{path} is not FASTA: it does not start with a '>' line")
    records = []
    for number, (title, letters) in enumerate(SimpleFastaParser(io.StringIO("\n".join(lines) + "\n")), 1):
        name, bases = title.split()[0] if title.strip() else f"record-{number}", "".join(letters.split()).upper()
        if found := NOT_A_BASE.search(bases):
            raise ValueError(f"{path}: {name} has {found[0]!r} at position {found.start() + 1}, which is not a base")
        records.append((name, bases))
    return records
