"""Check and time whole jobs by the clock, and describe their results."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.bench import results, timing

ROUNDS = 3
HEADER = ("Job", "Model", "Seconds", "GiB", "Targets", "Baselines")
GIB = 2**30
_JUDGED_BASELINE = "vortex"


class Contender(NamedTuple):
    run: Callable[[], Tensor]
    weight_bytes: int  # which count towards its peak, while other contenders' do not


class Prepared(NamedTuple):
    own: Contender
    errors: Callable[[Tensor], dict[str, tuple[float, float]]]  # gives each check's error and limit, for own's result
    baselines: dict[str, Contender]


@dataclass(frozen=True)
class Job:
    name: str
    model: str
    prepare: Callable[[], Prepared]
    targets: dict[str, float]  # on an H200: the least `speed_up` over vortex, and the most `time_s` and `peak_bytes`
    is_long: bool = False  # so it runs only once, and `prepare` has to compile its kernels

    def described(self, family: str) -> dict[str, Any]:
        return {"family": family, "name": self.name, "model": self.model, "targets": self.targets}


def _once(contender: Contender, device: torch.device) -> tuple[Tensor, float, int | None]:
    """Return the result, the seconds and the peak."""
    timing.synchronize(device)
    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        others = torch.cuda.memory_allocated(device) - contender.weight_bytes
    start = time.perf_counter()
    result = contender.run()
    timing.synchronize(device)
    return result, time.perf_counter() - start, torch.cuda.max_memory_allocated(device) - others if on_gpu else None


def measure(job: Job, device: torch.device) -> dict[str, Any]:
    """The contenders take turns, since GEMMs slow down as the GPU warms. A first round compiles, and is not counted."""
    timing.make_room(device)
    own, errors, baselines = job.prepare()
    failed: dict[str, Any] = {}
    if not job.is_long:
        own.run()
    for name, baseline in baselines.items():
        try:
            baseline.run()
        except Exception as error:  # a baseline's failure should not cost the other results
            failed[name] = {"failed": results.summarise(error)}
    working = {name: baseline for name, baseline in baselines.items() if name not in failed}
    rounds = [[_once(each, device) for each in (own, *working.values())] for _ in range(1 if job.is_long else ROUNDS)]
    cost, *others = (
        {"time_s": statistics.median(seconds for _, seconds, _ in runs), "peak_bytes": runs[-1][2]}
        for runs in zip(*rounds, strict=True)
    )
    found = errors(rounds[-1][0][0])
    checks = {name: {"found": x if math.isfinite(x) else None, "limit": limit} for name, (x, limit) in found.items()}
    passes = all(x <= limit for x, limit in found.values())  # false for NaN
    return cost | {"error": checks | {"passes": passes}, "peers": dict(zip(working, others, strict=True)) | failed}


def _gib(cost: dict[str, Any]) -> str:
    return "-" if cost["peak_bytes"] is None else f"{cost['peak_bytes'] / GIB:.1f}"


def _targets(job: dict[str, Any]) -> Iterator[str]:
    targets, baseline = job["targets"], job["peers"].get(_JUDGED_BASELINE, {})
    judged = []
    if "speed_up" in targets and "time_s" in baseline:
        judged.append((f"{targets['speed_up']:g}x", baseline["time_s"] / job["time_s"] >= targets["speed_up"]))
    if "time_s" in targets:
        judged.append((f"{targets['time_s']:g} s", job["time_s"] <= targets["time_s"]))
    if "peak_bytes" in targets:
        judged.append((f"{targets['peak_bytes'] / GIB:.3g} GiB", job["peak_bytes"] <= targets["peak_bytes"]))
    return (f"{target} {'met' if is_met else 'MISSED'}" for target, is_met in judged)


def _baseline(job: dict[str, Any], name: str) -> str:
    if "failed" in (cost := job["peers"][name]):
        return f"{name} failed: {cost['failed']}"
    memory = "" if cost["peak_bytes"] is None else f", {_gib(cost)} GiB"
    return f"{name}: {cost['time_s'] / job['time_s']:.2f}x the time{memory}"


def cells(job: dict[str, Any]) -> list[str]:
    """Return a job's row of a table under `HEADER`."""
    if "skipped" in job:
        return [job["name"], job["model"], "FAILED" if job.get("failed") else f"skipped: {job['skipped']}", "", "", ""]
    seconds = f"{job['time_s']:#.4g}" if job["error"]["passes"] else "WRONG"
    baselines = "; ".join(_baseline(job, name) for name in job["peers"])
    return [job["name"], job["model"], seconds, _gib(job), ", ".join(_targets(job)), baselines]
