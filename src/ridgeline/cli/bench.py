"""`ridgeline bench` and `ridgeline show`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from ridgeline.bench import markdown, plot, report, results, run
from ridgeline.bench.journal import Journal
from ridgeline.io import signals
from ridgeline.runtime import device as devices


def _is_same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after a long run."""
    for path in (getattr(arguments, "json", None), arguments.plot):
        if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
            raise ValueError(f"cannot write {path}: it must be a file in a writable folder")
    figures = getattr(arguments, "json", None) or getattr(arguments, "file", None)
    if arguments.plot and figures and _is_same_file(arguments.plot, figures):
        raise ValueError(f"--plot would overwrite the results in {figures}; choose another name")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw {arguments.plot}: its name must end in .png, .svg or .pdf")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; run: pip install matplotlib")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}; write it again with ridgeline bench --json") from None


def _present(found: dict[str, Any], arguments: argparse.Namespace) -> int:
    if getattr(arguments, "markdown", False):
        print(markdown.page(found), end="")
    else:
        report.show(found)
    if arguments.plot:
        plot.save(found, arguments.plot)
    faults = results.faults(found)
    for case in faults:
        kind, detail = ("wrong result", case["error"]) if "error" in case else ("failed", case["skipped"])
        print(f"{kind}: {case['name']}, {case['dtype']}, {case['shape']}: {detail}", file=sys.stderr)
    return 1 if faults else 0


def show(arguments: argparse.Namespace) -> int:
    _check_outputs(arguments)
    with _reading(arguments.file):
        return _present(results.load(arguments.file), arguments)


def bench(
    arguments: argparse.Namespace,
    progress_bar: Callable[[], AbstractContextManager[run.Progress]],
) -> int:
    _check_outputs(arguments)
    for family in arguments.families:
        if family not in run.FAMILIES:
            raise ValueError(f"there is no family {family!r}; choose from {', '.join(run.FAMILIES)}")
    if arguments.resume and not arguments.json:
        raise ValueError("--resume needs --json FILE, as the run to go on from had")
    device, families = devices.best_device(), list(dict.fromkeys(arguments.families or run.FAMILIES))
    cases = [(family, case) for family in families for case in run.FAMILIES[family](device, arguments.quick)]
    if not cases:
        raise ValueError(f"{', '.join(families)} has cases only on a GPU, and without --quick")

    journal = Journal(arguments.json) if arguments.json else None
    if journal and not arguments.resume and journal.unfinished.exists():
        raise ValueError(f"{journal.unfinished} holds a stopped run; add --resume to go on, or delete it to start anew")
    with _reading(arguments.json):
        earlier = journal.earlier(device, arguments.quick) if journal and arguments.resume else None
        if earlier:  # finds damage now, and not after the run
            report.show(earlier, quiet=True)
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
    return signals.exit_status(signal.SIGINT) if interrupted else status
