"""Share numbered units of work among torchrun's ranks. Whoever reaches a unit first does it, and rank 0 collects.

Only torchrun's store is used, so no rank waits for another until the end, and no file system has to be shared.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_PIECE_BYTES = 2**22  # the store refuses a value of more than 8 MiB
_PATIENCE = timedelta(days=1)  # rank 0 may first have to download the model
_POLL_SECONDS = 0.05


def own_gpu() -> torch.device | None:
    """Return this rank's GPU under torchrun. Ranks take turns if there are too few."""
    if not (dist.is_available() and dist.is_torchelastic_launched() and torch.cuda.is_available()):
        return None
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


class WorkQueue:
    def __init__(self, store: dist.Store | None = None, rank: int = 0, ranks: int = 1) -> None:
        self._store: Any = store
        self._ranks, self.is_first = ranks, rank == 0
        self._awaited: list[int] = []

    @classmethod
    def join(cls) -> WorkQueue:
        """Without torchrun, this process does all the work."""
        if not (dist.is_available() and dist.is_torchelastic_launched()):
            return cls()
        store, rank, ranks = next(dist.rendezvous("env://", timeout=_PATIENCE))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store may outlive a failed one
        return cls(dist.PrefixStore(f"ridgeline/{attempt}", store), rank, ranks)

    def _set(self, key: str, content: bytes) -> None:
        starts = range(0, len(content), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            self._store.set(f"{key}/{piece}", content[start : start + _PIECE_BYTES])
        self._store.set(key, str(len(starts)))  # last, since it announces the rest

    def _pieces(self, key: str) -> list[str]:
        return [f"{key}/{piece}" for piece in range(int(self._store.get(key)))]

    def send_plan(self, plan: Any) -> None:
        if self._ranks > 1:
            self._set("plan", json.dumps(plan).encode())

    def receive_plan(self) -> Any:
        return json.loads(b"".join(map(self._store.get, self._pieces("plan"))))

    def claim(self, unit: int) -> bool:
        """Whether this rank is to do the unit. Rank 0 must ask for every one, so that it knows which to await."""
        is_own = self._ranks == 1 or self._store.add(f"claim/{unit}", 1) == 1
        if self.is_first and not is_own:
            self._awaited.append(unit)
        return is_own

    def send(self, unit: int, content: bytes) -> None:
        self._set(f"result/{unit}", content)

    def leave(self) -> None:
        self._store.add("left", 1)

    def arrived(self) -> Iterator[tuple[int, bytes]]:
        """Yield the other ranks' results so far, each once."""
        for unit in [unit for unit in self._awaited if self._store.check([f"result/{unit}"])]:
            keys = self._pieces(f"result/{unit}")
            yield unit, b"".join(map(self._store.get, keys))
            self._awaited.remove(unit)
            for key in keys:
                self._store.delete_key(key)

    def remaining(self) -> Iterator[tuple[int, bytes]]:
        """Yield the rest as they come. Rank 0 may be the store's host, so it stays until the others have left."""
        while self._awaited or (self._ranks > 1 and self._store.add("left", 0) < self._ranks - 1):
            time.sleep(_POLL_SECONDS)
            yield from self.arrived()
