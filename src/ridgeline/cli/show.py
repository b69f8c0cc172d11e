"""`ridgeline show`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ridgeline.bench import results
from ridgeline.cli import bench_output

HELP = "print the tables of a file that bench --json wrote"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--markdown", action="store_true", help="print them as the manual's page of figures")
    bench_output.add_plot_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    bench_output.check_plot(arguments.plot, arguments.file)
    with bench_output.reading(arguments.file):
        found = results.load(arguments.file)
        if arguments.plot and found.get("jobs") and not found["cases"]:
            raise ValueError(f"--plot draws operations beside their roofline, and {arguments.file} has only whole jobs")
        return bench_output.present(found, arguments.plot, arguments.markdown)
