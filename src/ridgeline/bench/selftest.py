"""Run the checks of selftest_cases.py. They take seconds each to compile, so on a GPU they run side by side."""

from __future__ import annotations

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from ridgeline.bench import results, run, selftest_cases
from ridgeline.bench.case import Instance
from ridgeline.bench.selftest_cases import Check

# Over so few values, the ratio of two errors varies by chance. A fault is off by far more.
SLACK = 2
_MOST_JOBS = 8  # each holds its float64 reference on the GPU


class Outcome(NamedTuple):
    family: str
    name: str
    route: str
    fault: str | None
    share: float = 0.0  # of the error that is allowed


def _build(check: Check, device: torch.device) -> Instance | str:
    """Return its inputs, or why there are none."""
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            return check.build(device)
    except Exception as error:  # one fault should not hide the others
        return results.summarise(error)


def _judge(check: Check, instance: Instance | str) -> Outcome:
    if isinstance(instance, str):
        return Outcome(check.family, check.name, "", instance)
    outcome = partial(Outcome, check.family, check.name, instance.route)
    try:
        with torch.no_grad():
            errors = run.errors(instance, check.dtype)
    except Exception as error:
        return outcome(results.summarise(error))
    shares = [share / SLACK for e in errors for share in (e.rms / e.rms_limit, e.largest / e.largest_limit)]
    if wrong := [share for share in shares if not share <= 1]:  # which includes NaN
        return outcome(f"its error is {wrong[0]:.3g} times the limit")
    return outcome(None, max(shares))


def check_all(device: torch.device, is_serial: bool, progress: run.Progress) -> tuple[list[Outcome], list[str]]:
    """Return each check's outcome, and the warnings that Ridgeline gave."""
    checks, outcomes = list(selftest_cases.checks(device)), list[Outcome]()
    jobs = min(os.cpu_count() or 1, _MOST_JOBS) if device.type == "cuda" and not is_serial else 1
    with warnings.catch_warnings(record=True) as caught, run.strictly(device):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", module="ridgeline")
        # This thread draws all the inputs, so that they are the same in every run.
        instances = (_build(check, device) for check in checks)
        pool = ThreadPoolExecutor(jobs)
        try:
            for outcome in (pool.map if jobs > 1 else map)(_judge, checks, instances):
                outcomes.append(outcome)
                progress(f"{outcome.family}: {outcome.name}", len(outcomes), len(checks))
        finally:
            pool.shutdown(cancel_futures=True)
    return outcomes, [str(each.message) for each in caught]
