"""Judge the cases of a results file against their targets, their neighbours and the baselines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

# These stand among a case's baselines, but do less work than it does.
REFERENCES = frozenset(("bare products", "quantize alone", "one sequence", "plain call"))


class Miss(NamedTuple):
    case: dict[str, Any]
    measure: str
    found: float
    limit: float


def measured(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [case for case in results["cases"] if "skipped" not in case]


def over_roofline(case: dict[str, Any]) -> float:
    return case["time_us"] / case["floor_us"]


def baseline_times(case: dict[str, Any]) -> dict[str, float]:
    """Return the times of the baselines that do the same work."""
    return {
        name: baseline["time_us"]
        for name, baseline in case["peers"].items()
        if "failed" not in baseline and name not in REFERENCES
    }


def neighbour_of(case: dict[str, Any], results: dict[str, Any]) -> dict[str, Any] | None:
    name = case.get("neighbour", {}).get("name")
    return next(
        (other for other in measured(results) if (other["family"], other["name"]) == (case["family"], name)), None
    )


def _comparisons(case: dict[str, Any], results: dict[str, Any]) -> Iterator[Miss]:
    if case["target"] is not None:
        yield Miss(case, "the roofline", over_roofline(case), case["target"])
    for name, baseline in case["peers"].items():
        if case.get("peer_target") and "failed" not in baseline:
            yield Miss(case, name, case["time_us"] / baseline["time_us"], 1 / case["peer_target"])
    if neighbour := neighbour_of(case, results):
        yield Miss(case, "its neighbour", over_roofline(case) / over_roofline(neighbour), case["neighbour"]["limit"])


def misses(results: dict[str, Any]) -> list[Miss]:
    """Return the targets that were missed, the furthest first."""
    found = (each for case in measured(results) for each in _comparisons(case, results) if each.found > each.limit)
    return sorted(found, key=lambda miss: -miss.found / miss.limit)


def losses(results: dict[str, Any]) -> list[Miss]:
    """Return the cases in which a baseline was faster, the worst first."""
    found = []
    for case in measured(results):
        times = baseline_times(case)
        if times and min(times.values()) < case["time_us"]:
            best = min(times, key=times.__getitem__)
            found.append(Miss(case, best, case["time_us"] / times[best], 1))
    return sorted(found, key=lambda loss: -loss.found)
