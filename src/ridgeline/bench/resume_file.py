"""Keep a run's results on disk as they come, so that one that is stopped can be shown and resumed."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any

import torch

from ridgeline.bench import results
from ridgeline.io.resume_file import differences

_SECONDS_BETWEEN_WRITES = 10


class ResumeFile:
    """The results stand beside `path` until they are whole, so a stopped run never replaces a finished one."""

    def __init__(self, path: Path) -> None:
        self.path, self.unfinished = path, path.with_name(f"{path.name}.unfinished")
        self._written = time.monotonic()

    def earlier(self, device: torch.device, quick: bool) -> dict[str, Any] | None:
        """Return the results to go on from, if there are any."""
        source = self.unfinished if self.unfinished.exists() else self.path
        if not source.exists():
            return None
        found = results.load(source)
        then = {"device": found["device"], "--quick": found["quick"], **found["versions"]}
        now = {"device": results.device_name(device), "--quick": quick, **results.versions()}
        if changes := differences(then, now):
            raise ValueError(f"cannot resume {source}: {changes}")
        return found

    def note(self, found: dict[str, Any]) -> None:
        """Write now and then, for a process that is killed."""
        if time.monotonic() - self._written >= _SECONDS_BETWEEN_WRITES:
            with contextlib.suppress(OSError):  # the last write reports it
                self._write_unfinished(found)
            self._written = time.monotonic()

    def close(self, found: dict[str, Any]) -> None:
        if found.get("unreached") or not results.rows(found):
            self._write_unfinished(found)
        else:
            results.save(found, self.path)
            self.unfinished.unlink(missing_ok=True)

    def _write_unfinished(self, found: dict[str, Any]) -> None:
        if results.rows(found):
            results.save(found, self.unfinished)
