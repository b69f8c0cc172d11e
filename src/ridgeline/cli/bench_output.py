"""What `ridgeline bench` and `ridgeline show` share: the tables, the chart and the checks of their paths."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ridgeline.bench import markdown, plot, report, results
from ridgeline.io import outputs


def add_plot_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="also draw a chart, as PNG, SVG or PDF")


def check_plot(image: Path | None, figures: Path | None) -> None:
    if image is None:
        return
    outputs.check([image])
    if figures and outputs.is_same_file(image, figures):
        raise ValueError(f"--plot would overwrite the results in {figures}; choose another name")
    outputs.check_image(image)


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
        setting = case["model"] if results.is_job(case) else f"{case['dtype']}, {case['shape']}"
        print(f"{kind}: {case['name']}, {setting}: {detail}", file=sys.stderr)
    return 1 if faults else 0
