"""Let a process that is told to stop clean up first."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def exit_status(number: int) -> int:
    """Return what a shell reports for a process that this signal ended."""
    return 128 + number


def _exit(number: int, _frame: object) -> None:
    raise SystemExit(exit_status(number))


@contextmanager
def unwinding() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that `finally` blocks run. A program's own handlers stay."""
    is_main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    taken = [number for number in _STOPS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, _exit)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
