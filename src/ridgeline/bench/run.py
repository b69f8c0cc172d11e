"""Check and time cases."""

from __future__ import annotations

import gc
import math
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any
from unittest import mock

import torch

from ridgeline.bench import (
    accuracy,
    calibration,
    evo2,
    experts,
    finetune,
    generation,
    hadamard,
    hyena,
    jobs,
    mamba,
    mlp,
    norm,
    nvfp4,
    results,
    shape_cliffs,
    ssd,
    timing,
    training,
)
from ridgeline.bench.case import Case, Instance, Results
from ridgeline.bench.jobs import Job
from ridgeline.runtime.device import why_no_kernels

Progress = Callable[[str, int, int], None]  # hears each case's name, the cases done, and their number
FAMILIES: dict[str, Callable[[torch.device, bool], Iterator[Case | Job]]] = {
    "hyena": hyena.cases,
    "mamba": mamba.cases,
    "ssd": ssd.cases,
    "mlp": mlp.cases,
    "nvfp4": nvfp4.cases,
    "experts": experts.cases,
    "hadamard": hadamard.cases,
    "norm": norm.cases,
    "training": training.cases,
    "neighbours": shape_cliffs.cases,
    "evo2": evo2.jobs,
    "generation": generation.jobs,
    "finetune": finetune.jobs,
    "calibration": calibration.jobs,
}


def _as_list(results: Results) -> Sequence[torch.Tensor]:
    return [results] if isinstance(results, torch.Tensor) else results


def errors(instance: Instance, dtype: torch.dtype) -> list[accuracy.Error]:
    results = map(
        _as_list, (instance.decode(instance.run()), instance.reference(torch.float64), instance.reference(dtype))
    )
    return [
        accuracy.measure(found.to(exact.device), exact, plain) for found, exact, plain in zip(*results, strict=True)
    ]


def strictly(device: torch.device) -> AbstractContextManager[Any]:
    """Make it an error if a device that has kernels takes the PyTorch fallback."""
    has_kernels = device.type == "mps" or why_no_kernels(device) is None
    return mock.patch.dict(os.environ, {"RIDGELINE_STRICT": "1"} if has_kernels else {})


def _check(instance: Instance, dtype: torch.dtype) -> dict[str, Any]:
    """Return the error of the result that comes closest to its limit, or passes it."""
    error = max(errors(instance, dtype), key=lambda each: (not each.passes, each.rms / each.rms_limit))
    return {name: x if math.isfinite(x) else None for name, x in asdict(error).items()} | {"passes": error.passes}


def _costs(case: Case, contenders: Sequence[Sequence[timing.Call]], device: torch.device) -> list[dict[str, Any]]:
    times_us = timing.device_us(contenders, device, case.rounds)
    timing.make_room(device)  # the eager calls below cannot use the graphs' memory
    return [
        {
            "time_us": time_us,
            "host_us": timing.host_us(calls[0], device, time_us) if device.type == "cuda" else None,
            "peak_bytes": timing.peak_bytes(calls[0], device),
        }
        for calls, time_us in zip(contenders, times_us, strict=True)
    ]


def _measure(case: Case, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    timing.make_room(device)
    instances = [case.build(device) for _ in range(timing.input_sets(device, case.moved_bytes))]
    first, own = instances[0], [instance.run for instance in instances]
    found: dict[str, Any] = {"route": first.route, "error": _check(first, case.dtype)}
    found["output_bytes"] = sum(result.nbytes for result in _as_list(first.run()))
    found["plain_host_us"] = timing.plain_host_us(device)  # a host's speed drifts over a long run
    if not case.interleaved:
        found |= _costs(case, [own], device)[0]
    baselines: dict[str, Any] = {}
    waiting: dict[str, Sequence[timing.Call]] = {}
    for name in first.baselines:
        try:
            calls = [instance.baselines[name]() for instance in instances]
            if case.interleaved:
                calls[0]()
                waiting[name] = calls
            else:
                baselines[name] = _costs(case, [calls], device)[0]
        except Exception as error:  # a baseline's failure should not cost the other results
            baselines[name] = {"failed": results.summarise(error)}
        calls = []  # frees what the baseline prepared
    if case.interleaved:
        cost, *others = _costs(case, [own, *waiting.values()], device)
        found, baselines = found | cost, baselines | dict(zip(waiting, others, strict=True))
    return found | {"peers": baselines}


@contextmanager
def _quick_collections() -> Iterator[None]:
    """Each case collects garbage, which need not go through all that PyTorch has imported."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def start(device: torch.device, quick: bool) -> dict[str, Any]:
    """Return a results file's content, with the device's references and no cases yet."""
    return results.empty(device, quick, timing.bandwidth(device), timing.plain_host_us(device))


def _described(family: str, case: Case | Job, device: torch.device, bandwidth: float) -> dict[str, Any]:
    if isinstance(case, Job):
        return case.described(family)
    row: dict[str, Any] = {"family": family, "name": case.name, "dtype": str(case.dtype).removeprefix("torch.")}
    roofline_us = max(case.moved_bytes / bandwidth, case.exponentials / timing.exponential_rate(device))
    row |= {"shape": case.shape, "floor_us": roofline_us, "target": case.target, "peer_target": case.baseline_target}
    return row | ({"neighbour": case.neighbour} if case.neighbour else {})


def _outcome(case: Case | Job, device: torch.device) -> dict[str, Any]:
    try:
        return jobs.measure(case, device) if isinstance(case, Job) else _measure(case, device)
    except torch.OutOfMemoryError as error:
        return {"skipped": results.summarise(error)}
    except Exception as error:  # one case's fault should not cost the others
        timing.synchronize(device)  # raises if the device is lost to this process
        traceback.print_exception(error)
        return {"skipped": results.summarise(error), "failed": True}


def measure(
    found: dict[str, Any],
    cases: Sequence[tuple[str, Case | Job]],
    device: torch.device,
    progress: Progress,
    keep: Callable[[dict[str, Any]], None],
) -> None:
    """Add to `found` each of the families' cases that it has no figures for. `keep` gets it after each."""
    rows = {results.identity(row): row for row in results.rows(found)}
    described = [(_described(family, case, device, results.bandwidth(found)), case) for family, case in cases]
    measured = {key for key, row in rows.items() if "skipped" not in row}
    left = [(row, case) for row, case in described if results.identity(row) not in measured]
    found |= {"unreached": len(left), "resumed": found.get("resumed", 0) + (1 if rows and left else 0)}
    with torch.no_grad(), strictly(device), _quick_collections():
        for row, case in left:
            progress(f"{row['family']}: {case.name}", len(cases) - found["unreached"], len(cases))
            rows[results.identity(row)] = row | _outcome(case, device)
            found |= results.by_kind(rows.values()) | {"unreached": found["unreached"] - 1}
            keep(found)
