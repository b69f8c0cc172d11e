"""Check a command's output files before its work, and replace each only once it is whole."""

from __future__ import annotations

import gzip
import importlib.util
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

_IMAGES = (".png", ".svg", ".pdf")


def is_same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def check(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Refuse a file that cannot be written, or that would replace an input or another output."""
    taken = list(filter(None, inputs))
    for path in filter(None, outputs):
        if (path.exists() and not path.is_file()) or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: it must be a file in a writable folder")
        if any(is_same_file(path, other) for other in taken):
            raise ValueError(f"cannot write {path}: that would overwrite another of this run's files")
        taken.append(path)


def check_image(path: Path) -> None:
    if path.suffix.lower() not in _IMAGES:
        raise ValueError(f"cannot draw {path}: its name must end in .png, .svg or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; run: pip install matplotlib")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which becomes `path` if the block succeeds."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def text_file(path: Path | None) -> Iterator[TextIO]:
    """Yield a file to write, gzipped if its name says so, or else standard output."""
    if path is None:
        yield sys.stdout
        return
    with replacing(path) as draft, draft.open("wb") as file:
        # Without a name or a time, the same text gives the same bytes.
        content = gzip.GzipFile("", "wb", 6, file, mtime=0) if path.suffix.lower() == ".gz" else file
        with io.TextIOWrapper(content, encoding="utf-8", newline="") as lines:
            yield lines
