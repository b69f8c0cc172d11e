"""Show a long command's progress on standard error."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ridgeline.models import LogEntry

_SECONDS_BETWEEN_LINES = 30  # in a log


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield what takes the current step's name, the steps done, and their number."""
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("")

        def progress(name: str, done: int, total: int) -> None:
            bar.update(task, description=name, completed=done, total=total)
            if not console.is_terminal:
                print(f"[{done}/{total}] {name}", file=sys.stderr)

        yield progress


class JobProgress:
    """A bar on a terminal, and otherwise a line now and then."""

    def __init__(self, name: str, bar: Progress) -> None:
        self._name, self._bar, self._task = name, bar, bar.add_task("", total=None)
        self._started: float | None = None
        self._logged = 0.0

    def notice(self, message: str) -> None:
        self._bar.console.out(f"{self._name}: {message}", highlight=False)

    def _elapsed(self) -> float:
        if self._started is None:
            self._started = self._logged = time.monotonic()
            self._bar.start()  # not before, since a download has a bar of its own
            return 0
        return time.monotonic() - self._started

    def _show(self, text: str, done: int, total: int) -> None:
        self._bar.update(self._task, description=text, completed=done, total=total)
        if self._bar.disable and (done == total or time.monotonic() - self._logged >= _SECONDS_BETWEEN_LINES):
            self.notice(text)
            self._logged = time.monotonic()
        if done == total and not self._bar.disable:  # before a table goes to the same terminal
            self._bar.stop()

    def progress(self, computed: float, resumed: int, total: int) -> None:
        done, elapsed = round(computed) + resumed, self._elapsed()
        text = f"{done:,} of {total:,} bases"
        if computed and elapsed:
            rate = computed / elapsed
            text += f", {rate:,.0f} bases/s, {timedelta(seconds=round((total - done) / rate))} left"
        self._show(text, done, total)


class TrainingProgress(JobProgress):
    _first: LogEntry | None = None  # of this process

    def step(self, entry: LogEntry, steps: int) -> None:
        first = self._first = self._first or entry
        text, elapsed = f"step {entry.step:,} of {steps:,}", self._elapsed()
        if entry.held_out_loss is not None:
            self.notice(f"step {entry.step:,}: the held-out loss is {entry.held_out_loss:.4f}")
        if entry.step > first.step and elapsed:
            left = timedelta(seconds=round(elapsed * (steps - entry.step) / (entry.step - first.step)))
            text += f", loss {entry.loss:.4f}, {(entry.bases - first.bases) / elapsed:,.0f} bases/s, {left} left"
        self._show(text, entry.step, steps)


Shown = TypeVar("Shown", bound=JobProgress)


@contextmanager
def job_progress(name: str, kind: type[Shown]) -> Iterator[Shown]:
    console = Console(stderr=True)
    columns = (BarColumn(20), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal)
    try:
        yield kind(name, bar)
    finally:
        if bar.live.is_started:
            bar.stop()
