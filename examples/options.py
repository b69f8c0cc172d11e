"""What the examples check before they start: their options, their files and their packages."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ridgeline.io import outputs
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


def check_outputs(
    parser: argparse.ArgumentParser, written: Iterable[Path | None], inputs: Iterable[Path | None] = ()
) -> None:
    try:
        outputs.check(written, inputs)
    except ValueError as error:
        parser.error(str(error))
