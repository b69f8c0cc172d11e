"""Check and time cases."""

from __future__ import annotations

import gc
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any
from unittest import mock

import torch

from ridgeline.bench import accuracy, hadamard, hyena, mamba, mlp, neighbours, nvfp4, results, timing, training
from ridgeline.bench.case import Case, Instance, Results
from ridgeline.runtime.device import why_no_kernels

FAMILIES: dict[str, Callable[[torch.device, bool], Iterator[Case]]] = {
    "hyena": hyena.cases,
    "mamba": mamba.cases,
    "mlp": mlp.cases,
    "nvfp4": nvfp4.cases,
    "hadamard": hadamard.cases,
    "training": training.cases,
    "neighbours": neighbours.cases,
}


def _listed(results: Results) -> Sequence[torch.Tensor]:
    return [results] if isinstance(results, torch.Tensor) else results


def _check(instance: Instance, dtype: torch.dtype) -> dict[str, Any]:
    """Return the error of the result that comes closest to its limit, or passes it."""
    results = map(
        _listed, (instance.decode(instance.run()), instance.reference(torch.float64), instance.reference(dtype))
    )
    errors = [
        accuracy.measure(found.to(exact.device), exact, plain) for found, exact, plain in zip(*results, strict=True)
    ]
    error = max(errors, key=lambda each: (not each.passes, each.rms / each.rms_limit))
    return {name: x if math.isfinite(x) else None for name, x in asdict(error).items()} | {"passes": error.passes}


def _costs(case: Case, contenders: Sequence[Sequence[timing.Call]], device: torch.device) -> list[dict[str, Any]]:
    return [
        {
            "time_us": time_us,
            "host_us": timing.host_us(calls[0], device, time_us) if device.type == "cuda" else None,
            "peak_bytes": timing.peak_bytes(calls[0], device),
        }
        for calls, time_us in zip(contenders, timing.device_us(contenders, device, case.rounds), strict=True)
    ]


def _measure(case: Case, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    timing.make_room(device)
    instances = [case.build(device) for _ in range(timing.input_sets(device, case.moved_bytes))]
    first, own = instances[0], [instance.run for instance in instances]
    found: dict[str, Any] = {"route": first.route, "error": _check(first, case.dtype)}
    found["output_bytes"] = sum(result.nbytes for result in _listed(first.run()))
    if not case.interleaved:
        found |= _costs(case, [own], device)[0]
    peers: dict[str, Any] = {}
    waiting: dict[str, Sequence[timing.Call]] = {}
    for name in first.peers:
        try:
            calls = [instance.peers[name]() for instance in instances]
            if case.interleaved:
                calls[0]()
                waiting[name] = calls
            else:
                peers[name] = _costs(case, [calls], device)[0]
        except Exception as error:  # a peer's failure should not cost the other results
            peers[name] = {"failed": results.summarise(error)}
        calls = []  # frees what the peer prepared
    if case.interleaved:
        cost, *others = _costs(case, [own, *waiting.values()], device)
        found, peers = found | cost, peers | dict(zip(waiting, others, strict=True))
    return found | {"peers": peers}


@contextmanager
def _quick_collections() -> Iterator[None]:
    """Each case collects garbage, which need not go through all that PyTorch has imported."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def run(
    families: Sequence[str], device: torch.device, quick: bool, progress: Callable[[str, int, int], None]
) -> dict[str, Any]:
    """Return the results file's content. `progress` hears each case's name, the cases done, and their number."""
    cases = [(family, case) for family in families for case in FAMILIES[family](device, quick)]
    progress("bandwidth", 0, len(cases))
    bandwidth = timing.bandwidth(device)
    rows: list[dict[str, Any]] = []
    strict = {} if why_no_kernels(device) else {"RIDGELINE_STRICT": "1"}
    with torch.no_grad(), mock.patch.dict(os.environ, strict), _quick_collections():
        for family, case in cases:
            progress(f"{family}: {case.name}", len(rows), len(cases))
            row: dict[str, Any] = {"family": family, "name": case.name, "dtype": str(case.dtype).removeprefix("torch.")}
            floor_us = max(case.moved_bytes / bandwidth, case.exponentials / timing.exponential_rate(device))
            row |= {"shape": case.shape, "floor_us": floor_us, "target": case.target, "peer_target": case.peer_target}
            row |= {"neighbour": case.neighbour} if case.neighbour else {}
            try:
                rows.append(row | _measure(case, device))
            except torch.OutOfMemoryError as error:
                rows.append(row | {"skipped": results.summarise(error)})
    small = torch.ones(1024, device=device)
    plain_host_us = timing.host_us(lambda: small + small, device, 1) if device.type == "cuda" else None
    return results.assemble(device, quick, bandwidth, plain_host_us, rows)
