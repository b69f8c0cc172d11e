"""Check and time whole jobs by the clock, and describe their results."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ridgeline.bench import results, timing

ROUNDS = 3
HEADER = ("Job", "Model", "Seconds", "GiB", "Targets", "Baselines")
GIB = 2**30
_JUDGED_BASELINE = "vortex"


class Contender(NamedTuple):
    run: Callable[[], Any]
    weight_bytes: int  # which count towards its peak, while other contenders' do not
    warm_up: Callable[[], None] | None = None  # of a slow baseline, which then runs only once, after all the others


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


class Prepared(NamedTuple):
    own: Contender
    errors: Callable[[Any], dict[str, tuple[float, float]]]  # gives each check's error and limit, for own's result
    baselines: dict[str, Contender]


@dataclass(frozen=True)
class Job:
    name: str
    model: str
    prepare: Callable[[], Prepared]
    targets: dict[
        str, float
    ]  # on an H200: the least `speed_up` over vortex and `tokens_s`; the most `time_s`, `peak_bytes`
    is_long: bool = False  # so it runs only once, and `prepare` has to compile its kernels
    tokens: int | None = None  # that each contender generates, or trains on

    def described(self, family: str) -> dict[str, Any]:
        found = {"family": family, "name": self.name, "model": self.model, "targets": self.targets}
        return found if self.tokens is None else found | {"tokens": self.tokens}


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _once(contender: Contender, device: torch.device) -> tuple[Any, float, int | None]:
    """Return the result, the seconds and the peak."""
    timing.synchronize(device)
    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        others = torch.cuda.memory_allocated(device) - contender.weight_bytes
    start = time.perf_counter()
    result = contender.run()
    timing.synchronize(device)
    return result, time.perf_counter() - start, torch.cuda.max_memory_allocated(device) - others if on_gpu else None


def _failure(warm_up: Callable[[], Any]) -> dict[str, Any] | None:
    try:
        warm_up()
    except Exception as error:  # a baseline's failure should not cost the other results
        return {"failed": results.summarise(error)}
    return None


def _cost(runs: Sequence[tuple[Any, float, int | None]]) -> dict[str, Any]:
    return {"time_s": statistics.median(seconds for _, seconds, _ in runs), "peak_bytes": runs[-1][2]}


def measure(job: Job, device: torch.device) -> dict[str, Any]:
    """The contenders take turns, since GEMMs slow down as the GPU warms. A first round compiles, and is not counted."""
    gc.collect()  # an earlier job's model may lie in a cycle
    timing.make_room(device)
    own, errors, baselines = job.prepare()
    allocated = _allocated(device)
    if not job.is_long:
        own.run()
    own = own._replace(weight_bytes=own.weight_bytes + _allocated(device) - allocated)  # with a state that it keeps
    quick = {name: baseline for name, baseline in baselines.items() if baseline.warm_up is None}
    peers = {name: _failure(baseline.run) for name, baseline in quick.items()}
    working = {name: baseline for name, baseline in quick.items() if peers[name] is None}
    rounds = [[_once(each, device) for each in (own, *working.values())] for _ in range(1 if job.is_long else ROUNDS)]
    cost, *others = map(_cost, zip(*rounds, strict=True))
    peers |= dict(zip(working, others, strict=True))
    found = errors(rounds[-1][0][0])
    for name, baseline in baselines.items():
        if baseline.warm_up is not None:
            peers[name] = _failure(baseline.warm_up) or _cost([_once(baseline, device)])
    checks = {name: {"found": x if math.isfinite(x) else None, "limit": limit} for name, (x, limit) in found.items()}
    passes = all(x <= limit for x, limit in found.values())  # false for NaN
    return cost | {"error": checks | {"passes": passes}, "peers": peers}


def _gib(cost: dict[str, Any]) -> str:
    return "-" if cost["peak_bytes"] is None else f"{cost['peak_bytes'] / GIB:.1f}"


def _targets(job: dict[str, Any]) -> Iterator[str]:
    targets, baseline = job["targets"], job["peers"].get(_JUDGED_BASELINE, {})
    judged = []
    if "speed_up" in targets and "time_s" in baseline:
        judged.append((f"{targets['speed_up']:g}x", baseline["time_s"] / job["time_s"] >= targets["speed_up"]))
    if "tokens_s" in targets:
        judged.append((f"{targets['tokens_s']:,g} tokens/s", job["tokens"] / job["time_s"] >= targets["tokens_s"]))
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
    rate = f" ({job['tokens'] / job['time_s']:,.0f} tokens/s)" if "tokens" in job else ""
    seconds = f"{job['time_s']:#.4g}{rate}" if job["error"]["passes"] else "WRONG"
    baselines = "; ".join(_baseline(job, name) for name in job["peers"])
    return [job["name"], job["model"], seconds, _gib(job), ", ".join(_targets(job)), baselines]
