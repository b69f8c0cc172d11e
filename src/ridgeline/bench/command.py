"""`ridgeline bench` and `ridgeline show`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from ridgeline.bench import markdown, plot, report, results, run
from ridgeline.bench.journal import Journal
from ridgeline.runtime import device as devices

_INTERRUPTED = 130  # what a shell reports after Ctrl-C


def _check_outputs(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after a long run."""
    for path in (getattr(arguments, "json", None), arguments.plot):
        if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
            parser.error(f"cannot write {path}: it must be a file in a writable folder")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"cannot draw {arguments.plot}: its name must end in .png, .svg or .pdf")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib; run: pip install matplotlib")


@contextmanager
def _reading(parser: argparse.ArgumentParser, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except (KeyError, TypeError) as error:
        parser.error(f"{path} is damaged: {error!r}")


def _present(found: dict[str, Any], arguments: argparse.Namespace) -> int:
    if getattr(arguments, "markdown", False):
        print(markdown.page(found), end="")
    else:
        report.show(found, Console(highlight=False))
    if arguments.plot:
        plot.save(found, arguments.plot)
    faults = results.faults(found)
    for case in faults:
        kind, detail = ("wrong result", case["error"]) if "error" in case else ("failed", case["skipped"])
        print(f"{kind}: {case['name']}, {case['dtype']}, {case['shape']}: {detail}", file=sys.stderr)
    return 1 if faults else 0


def show(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    _check_outputs(parser, arguments)
    with _reading(parser, arguments.file):
        return _present(results.load(arguments.file), arguments)


def bench(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    progress_bar: Callable[[], AbstractContextManager[run.Progress]],
) -> int:
    _check_outputs(parser, arguments)
    for family in arguments.families:
        if family not in run.FAMILIES:
            parser.error(f"there is no family {family!r}; choose from {', '.join(run.FAMILIES)}")
    if arguments.resume and not arguments.json:
        parser.error("--resume needs --json FILE, as the run to go on from had")
    device, families = devices.best_device(), list(dict.fromkeys(arguments.families or run.FAMILIES))
    cases = [(family, case) for family in families for case in run.FAMILIES[family](device, arguments.quick)]
    if not cases:
        parser.error(f"{', '.join(families)} has cases only on a GPU, and without --quick")

    journal = Journal(arguments.json) if arguments.json else None
    with _reading(parser, arguments.json):
        earlier = journal.earlier(device, arguments.quick) if journal and arguments.resume else None
        if earlier:  # finds damage now, and not after the run
            report.show(earlier, Console(quiet=True))
    found, interrupted = earlier or run.start(device, arguments.quick), False
    try:
        with progress_bar() as progress:
            run.measure(found, cases, device, progress, journal.note if journal else lambda _: None)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        try:
            if journal:
                journal.close(found)
        finally:  # a full disk should not cost the tables
            status = _present(found, arguments)
        if journal and found.get("unreached") and found["cases"]:
            print(f"The results so far are in {journal.unfinished}; add --resume to go on.", file=sys.stderr)
    return _INTERRUPTED if interrupted else status
