"""Read a text file that may be gzipped."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARK = "\ufeff"


def lines(path: Path) -> Iterator[str]:
    """Yield the lines, whatever their ends. Files that were joined may have a byte order mark before any of them."""
    with path.open("rb") as file:
        content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        try:
            for line in io.TextIOWrapper(content, encoding="utf-8", errors="replace"):
                if "\0" in line:
                    raise ValueError(f"{path} is binary or UTF-16, expected UTF-8 text, plain or gzipped")
                yield line.removeprefix(_BYTE_ORDER_MARK)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a truncated or damaged gzip file: {error}") from None
