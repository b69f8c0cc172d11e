"""`ridgeline bench`."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path

from ridgeline.bench import report, results
from ridgeline.bench.jobs import Job
from ridgeline.bench.resume_file import ResumeFile
from ridgeline.bench.run import FAMILIES, measure, start
from ridgeline.cli import bench_output
from ridgeline.cli.progress import progress_bar
from ridgeline.io import outputs, signals
from ridgeline.runtime import device as devices

HELP = "check and time the operations and whole jobs; exits with 1 if one is wrong or fails"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="run only the main cases, on the smaller shapes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    parser.add_argument("--resume", action="store_true", help="run only the cases that the last run into FILE left")
    bench_output.add_plot_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    outputs.check([arguments.json])
    bench_output.check_plot(arguments.plot, arguments.json)
    for family in arguments.families:
        if family not in FAMILIES:
            raise ValueError(f"there is no family {family!r}; choose from {', '.join(FAMILIES)}")
    if arguments.resume and not arguments.json:
        raise ValueError("--resume needs --json FILE, as the run to go on from had")
    device, families = devices.best_device(), list(dict.fromkeys(arguments.families or FAMILIES))
    cases = [(family, case) for family in families for case in FAMILIES[family](device, arguments.quick)]
    if not cases:
        raise ValueError(f"{', '.join(families)} has cases only on a GPU, and without --quick")
    if arguments.plot and all(isinstance(case, Job) for _, case in cases):
        raise ValueError(
            f"--plot draws operations beside their roofline, and {', '.join(families)} has only whole jobs"
        )

    resume_file = ResumeFile(arguments.json) if arguments.json else None
    if resume_file and not arguments.resume and resume_file.unfinished.exists():
        raise ValueError(
            f"{resume_file.unfinished} holds a stopped run; add --resume to go on, or delete it to start anew"
        )
    with bench_output.reading(arguments.json):
        earlier = resume_file.earlier(device, arguments.quick) if resume_file and arguments.resume else None
        if earlier:  # finds damage now, and not after the run
            report.show(earlier, quiet=True)
    found, interrupted = earlier or start(device, arguments.quick), False
    try:
        with progress_bar() as progress:
            measure(found, cases, device, progress, resume_file.note if resume_file else lambda _: None)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        try:
            if resume_file:
                resume_file.close(found)
        finally:  # a full disk should not cost the tables
            status = bench_output.present(found, arguments.plot)
        if resume_file and found.get("unreached") and results.rows(found):
            print(f"The results so far are in {resume_file.unfinished}; add --resume to go on.", file=sys.stderr)
    return signals.exit_status(signal.SIGINT) if interrupted else status
