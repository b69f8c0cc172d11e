"""Measure device time, host time, peak memory and the bandwidth that sets the roofline."""

from __future__ import annotations

import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch

Call = Callable[[], Any]
ROUNDS = 9
_ROUND_US = 3000  # a graph repeats its calls up to this, so that its own launch is negligible
_MAX_REPEATS = 50
_HOST_ROUNDS, _HOST_CALLS, _FEWEST_HOST_CALLS = 3, 100, 2
_HOST_ROUND_US = 30000
_SLOW_DEVICE_SECONDS = 0.3  # spent on each measurement off the GPU
_CACHE_MULTIPLE = 6
_EXPONENTIALS_A_CLOCK = 16  # of an SM
_SETTLE_SECONDS = 0.2  # kernels run slower just after gigabytes of memory have been freed
_REST_SECONDS = 0.05  # lets the GPU's clock recover from the check before
_CACHED_SHARE = 0.25  # of the GPU's memory


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def input_sets(device: torch.device, moved_bytes: int) -> int:
    """Return how many sets of inputs a case must rotate over, so that the L2 cache cannot hold them."""
    if device.type != "cuda":
        return 1
    wanted = _CACHE_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size
    return min(wanted // moved_bytes + 1, _MAX_REPEATS)


def _between_events(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)


@cache
def _graph_pool() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """Return a stream to capture on, and a graph whose memory all others share, so that none has to be freed."""
    stream, holder = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(holder, stream=stream):
        torch.ones(1, device="cuda")
    return stream, holder


def make_room(device: torch.device) -> None:
    """Free cached memory if there is much of it. The graphs' pool and the usual one cannot use each other's."""
    if device.type != "cuda":
        return
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if cached > _CACHED_SHARE * torch.cuda.get_device_properties(device).total_memory:
        _graph_pool.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
        time.sleep(_SETTLE_SECONDS)


def _capture(calls: Sequence[Call], device: torch.device) -> Callable[[], float]:
    """Return what times one round, in microseconds a call."""
    estimate = min(_between_events(calls[0]) for _ in range(2))
    repeats = max(min(int(_ROUND_US / estimate), _MAX_REPEATS) // len(calls), 1)
    make_room(device)  # nothing can be freed during a capture
    graph, (stream, holder) = torch.cuda.CUDAGraph(), _graph_pool()
    with torch.cuda.stream(stream):
        graph.capture_begin(holder.pool())
        try:
            for _ in range(repeats):
                held = [call() for call in calls]  # the outputs rotate too
                del held
        finally:
            graph.capture_end()
    return lambda: _between_events(graph.replay) / (repeats * len(calls))


def _in_graphs(contenders: Sequence[Sequence[Call]], device: torch.device, rounds: int) -> list[float]:
    timers = [_capture(calls, device) for calls in contenders]
    time.sleep(_REST_SECONDS)
    times: list[list[float]] = [[] for _ in timers]
    for first in range(1 + rounds):
        for i in range(first, first + len(timers)):  # each goes first in turn, since the GPU warms within a round
            times[i % len(timers)].append(timers[i % len(timers)]())
    return [statistics.median(own[1:]) for own in times]


def _by_clock(call: Call, device: torch.device) -> float:
    times: list[float] = []
    while len(times) < ROUNDS and sum(times) < _SLOW_DEVICE_SECONDS:
        start = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def device_us(contenders: Sequence[Sequence[Call]], device: torch.device, rounds: int = ROUNDS) -> list[float]:
    """Return the median time of one call of each contender, whose calls do the same work on different inputs.

    On a GPU the contenders take turns.
    """
    for calls in contenders:
        calls[0]()
    synchronize(device)
    if device.type == "cuda":
        return _in_graphs(contenders, device, rounds)
    return [_by_clock(calls[0], device) for calls in contenders]


def host_us(call: Call, device: torch.device, device_us: float) -> float:
    """Return the time that the host needs to queue one eager call, with too few queued for it to have to wait.

    The first call after a wait finds the processor's caches cold, and does not count.
    """
    count, times = min(max(int(_HOST_ROUND_US / device_us), _FEWEST_HOST_CALLS), _HOST_CALLS), []
    for _ in range(_HOST_ROUNDS):
        synchronize(device)
        call()
        for _ in range(count):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def plain_host_us(device: torch.device) -> float | None:
    """Return the host time of `x + x`."""
    small = torch.ones(1024, device=device)
    return host_us(lambda: small + small, device, 1) if device.type == "cuda" else None


def _cpu_peak_bytes(call: Call) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or a CUDA build complains that there is no GPU
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())  # type: ignore[union-attr]
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """Return the most that a call allocates, its result included, on the devices that keep count."""
    if device.type != "cuda":
        return _cpu_peak_bytes(call) if device.type == "cpu" else None
    gc.collect()  # older garbage that went during the call would lower the figure
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def bandwidth(device: torch.device) -> float:
    """Return the bytes a microsecond, read plus written, of a large elementwise kernel."""
    source = torch.randn(2**29 if device.type == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_us([[lambda: torch.neg(source, out=target)]], device)[0]


def exponential_rate(device: torch.device) -> float:
    """Return the exponentials a microsecond of a GPU at its top clock, or infinity where that is not known."""
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    kilohertz = getattr(properties, "clock_rate", math.inf)
    return _EXPONENTIALS_A_CLOCK * getattr(properties, "multi_processor_count", 1) * kilohertz / 1e3
