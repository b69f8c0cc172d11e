"""Keep a job's results in SQLite as they come, so that it can go on after it was killed."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

_TABLES = """
CREATE TABLE IF NOT EXISTS job (description TEXT);
CREATE TABLE IF NOT EXISTS results (unit INTEGER PRIMARY KEY, content BLOB);
"""


def beside(output: Path | None) -> Path | None:
    return output and output.with_name(f"{output.name}.unfinished")


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    """Say what keeps a run from going on with an earlier one. It is empty if nothing does."""
    return "; ".join(f"{key} was {earlier.get(key)} and is {x}" for key, x in now.items() if earlier.get(key) != x)


class ResumeFile:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def description(self) -> dict[str, Any] | None:
        """Return that of the job whose results are here, if there are any."""
        found = self._database.execute("SELECT description FROM job WHERE EXISTS (SELECT 1 FROM results)").fetchone()
        return found and json.loads(found[0])

    def describe(self, description: dict[str, Any]) -> None:
        with self._database:
            self._database.execute("DELETE FROM job")
            self._database.execute("INSERT INTO job VALUES (?)", [json.dumps(description)])

    def add(self, unit: int, content: bytes) -> None:
        with self._database:
            self._database.execute("INSERT INTO results VALUES (?, ?)", [unit, content])

    def units(self) -> list[int]:
        return [unit for (unit,) in self._database.execute("SELECT unit FROM results")]

    def results(self) -> Iterator[bytes]:
        return (content for (content,) in self._database.execute("SELECT content FROM results ORDER BY unit"))


@contextmanager
def opened(path: Path | None) -> Iterator[ResumeFile]:
    """The file outlives the block only if that fails after a result. Without a path, SQLite makes a temporary one."""
    is_needed = True  # until it is known to be this process's own
    try:
        with closing(sqlite3.connect(path.absolute() if path else "", timeout=0)) as database:
            # The lock is held to the end, so that the same job cannot run twice at once.
            database.executescript(f"PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; {_TABLES} COMMIT;")
            file = ResumeFile(database)
            try:
                yield file
            except BaseException:
                is_needed = file.description() is not None
                raise
            is_needed = False
    except sqlite3.Error as error:
        cause = "another process is running this job" if "locked" in str(error) else error
        raise OSError(f"cannot use {path or 'a temporary file'}, which holds the results so far: {cause}") from None
    finally:
        if path and not is_needed:
            path.unlink(missing_ok=True)
