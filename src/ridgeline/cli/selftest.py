"""`ridgeline selftest`."""

from __future__ import annotations

import argparse
import time
from itertools import groupby
from operator import attrgetter

from ridgeline.bench import selftest
from ridgeline.cli import info
from ridgeline.cli.progress import progress_bar
from ridgeline.runtime import device as devices

HELP = "check each route of this device against float64, and print a report; exits with 1 unless all pass"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1; by default the best one")
    parser.add_argument("--serial", action="store_true", help="one check at a time, to see which one crashes the GPU")


def run(arguments: argparse.Namespace) -> int:
    device, start = devices.usable(arguments.device), time.monotonic()
    reason = devices.why_no_kernels(device)
    info.print_lines(info.facts(device) | ({"no CUDA kernels": reason} if reason else {}))
    with progress_bar() as progress:
        outcomes, warnings = selftest.check_all(device, arguments.serial, progress)
    summary = {}
    for family, group in groupby(outcomes, attrgetter("family")):
        own = list(group)
        passed = [each for each in own if each.fault is None]
        routes = ", ".join(dict.fromkeys(name for each in passed for name in each.route.split("/")))
        worst = max((each.share for each in passed), default=0)
        summary[family] = f"{len(passed)} of {len(own)} pass, within {worst:.0%} of the limit: {routes}"
    print()
    info.print_lines(summary)
    faults = [f"FAIL {each.family}: {each.name} [{each.route}]: {each.fault}" for each in outcomes if each.fault]
    faults += [f"WARNING {warning}" for warning in warnings]
    print(
        "",
        *faults,
        f"{'FAIL' if faults else 'PASS'}: {len(outcomes)} checks in {time.monotonic() - start:.0f} s",
        sep="\n",
    )
    return int(bool(faults))
