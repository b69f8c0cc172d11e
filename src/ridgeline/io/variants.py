"""Read variants from VCF, or from a table that names its columns.

Both go through `csv`. The readers that are made for VCF end at a faulty record, which here has to keep its row.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ridgeline.io import text

MOST_ALLELES = 10**7
_MOST_TITLE_LINES = 100
_SEPARATORS = "\t,;| "
_LONGEST_CELL = 2**31 - 1  # the REF of a structural variant may be long
_HEADINGS = {
    "chrom": re.compile(r"chr|chrom|chromosome|contig|seqnames?"),
    "pos": re.compile(r"(pos|position)(hg\d+|grch\d+)?"),
    "ref": re.compile(r"(ref|reference)(allele)?"),
    "alt": re.compile(r"(alt|alternate|alternative)(allele)?"),
}
# Also with separators of thousands or a fraction of zero. "1.000" could be either.
_POSITION = re.compile(r"(?!\d{1,3}[.,]000$)(?:(\d{1,18})(?:[.,]0+)?|(\d{1,3}(?:[,.'\s]\d{3}){1,5}))")
_BASES = re.compile("[ACGTUN]+", re.IGNORECASE)
_MISSING = ("", ".", "-", "NA", "NAN")  # R and pandas write the last two, which would pass for bases


class Variant(NamedTuple):
    """One alternative allele. Cells that could not be read keep their text, and `note` says why."""

    chrom: str
    pos: int | str
    ref: str
    alt: str
    note: str


def _columns(cells: list[str], path: Path) -> list[int] | None:
    """Return where chrom, pos, ref and alt stand, if these cells are the header."""
    words = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    found = {name: [i for i, word in enumerate(words) if form.fullmatch(word)] for name, form in _HEADINGS.items()}
    if not all(found.values()):
        return None
    for name, places in found.items():
        if len(places) > 1:
            raise ValueError(f"{path} has several columns for {name}: {', '.join(cells[i] for i in places)}; keep one")
    return [places[0] for places in found.values()]


def _header(lines: Iterator[str], path: Path) -> tuple[str, list[str], list[int]]:
    """Read up to the header, and return its separator, its cells and the columns."""
    for line in islice((line for line in lines if line.strip() and not line.startswith("##")), _MOST_TITLE_LINES):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if columns := _columns(cells, path):
                return separator, cells, columns
    raise ValueError(f"{path} has no header, expected VCF's #CHROM line or columns named chrom, pos, ref and alt")


def _position(cell: str) -> int | str:
    found = _POSITION.fullmatch(cell)
    return int(re.sub(r"\D", "", found[1] or found[2])) if found else cell


def _allele(cell: str) -> str:
    return cell.upper() if _BASES.fullmatch(cell) else cell


def _fault(pos: int | str, ref: str, alt: str) -> str:
    if not isinstance(pos, int) or pos < 1:
        return "POS is not clearly a whole number from 1"
    for name, allele in (("REF", ref), ("ALT", alt)):
        if allele.upper() in _MISSING:
            return f"{name} is missing; as in VCF, an indel includes the base before it"
        if not _BASES.fullmatch(allele):
            return f"{name} is symbolic or ambiguous, expected bases of A, C, G, T and N"
    return ""


def _variants(lines: Iterator[str], path: Path) -> Iterator[Variant]:
    separator, header, columns = _header(lines, path)
    is_vcf = header[0].strip().upper() == "#CHROM" and separator == "\t"  # in which a quotation mark joins no lines
    quoting: Any = csv.QUOTE_NONE if is_vcf else csv.QUOTE_MINIMAL
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting, strict=True):
        chrom, cell, ref, alts = (row[i].strip().strip('"') if i < len(row) else "" for i in columns)
        pos = _position(cell)
        if not any(map(str.strip, row)) or (row[0].startswith("#") and isinstance(pos, str)):  # an id may start so too
            continue
        is_shifted = not is_vcf and any(map(str.strip, row[len(header) :]))
        for alt in map(str.strip, alts.split(",")):
            note = "the row has more cells than the header" if is_shifted else _fault(pos, ref, alt)
            yield Variant(chrom, pos, _allele(ref), _allele(alt), note)


def read(path: Path) -> list[Variant]:
    """Return one variant for each alternative allele, in the file's order."""
    usual = csv.field_size_limit(_LONGEST_CELL)
    try:
        found = list(islice(_variants(text.lines(path), path), MOST_ALLELES + 1))
    except csv.Error as error:
        raise ValueError(f"{path} has a quotation mark out of place: {error}") from None
    finally:
        csv.field_size_limit(usual)
    if len(found) > MOST_ALLELES:
        raise ValueError(f"{path} has more than {MOST_ALLELES:,} alleles; split it")
    return found


def contig_key(name: str) -> str:
    """Return what the names that files give one contig have in common: `chr1` is `1`, and `chrM` is `MT`."""
    plain = name.lower().removeprefix("chr")
    return "mt" if plain == "m" else plain
