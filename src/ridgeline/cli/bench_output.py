"""What `ridgeline bench` and `ridgeline show` share: the tables, the chart and the checks of their paths."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ridgeline.bench import markdown, plot, report, results


def _is_same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def add_plot_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="also draw a chart, as PNG, SVG or PDF")


def check_writable(path: Path | None) -> None:
    """Refuse now what would otherwise fail after a long run."""
    if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ValueError(f"cannot write {path}: it must be a file in a writable folder")


def check_plot(image: Path | None, figures: Path | None) -> None:
    if image is None:
        return
    check_writable(image)
    if figures and _is_same_file(image, figures):
        raise ValueError(f"--plot would overwrite the results in {figures}; choose another name")
    if image.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw {image}: its name must end in .png, .svg or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; run: pip install matplotlib")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}; write it again with ridgeline bench --json") from None


def present(found: dict[str, Any], image: Path | None, as_markdown: bool = False) -> int:
    """Return the exit status."""
    if as_markdown:
        print(markdown.page(found), end="")
    else:
        report.show(found)
    if image:
        plot.save(found, image)
    faults = results.faults(found)
    for case in faults:
        kind, detail = ("wrong result", case["error"]) if "error" in case else ("failed", case["skipped"])
        print(f"{kind}: {case['name']}, {case['dtype']}, {case['shape']}: {detail}", file=sys.stderr)
    return 1 if faults else 0
