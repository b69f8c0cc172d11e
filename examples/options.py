"""What the examples check before they start: their options, their files and their packages."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ridgeline.io.extras import require


def import_transformers() -> Any:
    """Return transformers, or end with the remedy if it is missing or too old."""
    try:
        return require("transformers")
    except ImportError as error:
        sys.exit(f"error: {error}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _is_same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def check_outputs(
    parser: argparse.ArgumentParser, outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()
) -> None:
    """Refuse, before the work, a file that cannot be written or would replace an input or another output."""
    taken = list(filter(None, inputs))
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write {path}: it must be a file in a writable folder")
        if any(_is_same_file(path, other) for other in taken):
            parser.error(f"cannot write {path}: that would overwrite another of this run's files")
        taken.append(path)
