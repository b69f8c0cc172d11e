"""Write tables and bedGraph tracks. Each starts with one comment, which holds JSON that says how it was made."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from torch import Tensor

from ridgeline.io import outputs

_FORMULA_STARTS = ("=", "+", "-", "@")
_TRACK_LINES = 2**16  # at a time


def write_comment(file: TextIO, description: Mapping[str, Any]) -> None:
    file.write(f"# {json.dumps(description)}\n")


def _cell(value: object) -> object:
    """A spreadsheet would run text that looks like a formula."""
    if isinstance(value, float):
        return f"{value:.9g}"
    return f"'{value}" if isinstance(value, str) and len(value) > 1 and value.startswith(_FORMULA_STARTS) else value


def write_table(
    path: Path | None, description: Mapping[str, Any], header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Separate the cells with tabs, or with commas if the file's name says so. None is an empty cell."""
    is_csv = path is not None and path.name.lower().removesuffix(".gz").endswith(".csv")
    with outputs.text_file(path) as file:
        write_comment(file, description)
        writer = csv.writer(file, delimiter="," if is_csv else "\t", lineterminator="\n")
        writer.writerow(header)
        writer.writerows(map(_cell, row) for row in rows)


def write_track(file: TextIO, name: str, start: int, values: Tensor) -> None:
    """Write a bedGraph line for each base from `start`, which is counted from 0."""
    for first in range(0, len(values), _TRACK_LINES):
        numbered = enumerate(values[first : first + _TRACK_LINES].tolist(), start + first)
        file.writelines(f"{name}\t{at}\t{at + 1}\t{value:.6g}\n" for at, value in numbered)
