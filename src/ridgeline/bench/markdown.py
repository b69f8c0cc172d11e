"""Write results as the manual's page of figures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any

from ridgeline.bench import jobs, target_checks
from ridgeline.bench.report import MIB, dimensions, interruptions, number
from ridgeline.bench.target_checks import over_roofline

_TITLES = {
    "hyena": "Hyena",
    "mamba": "Mamba",
    "ssd": "Mamba-2",
    "mlp": "Gated MLP",
    "nvfp4": "NVFP4",
    "experts": "NVFP4 experts",
    "hadamard": "Hadamard transform",
    "norm": "RMSNorm and rotary",
    "training": "Training",
    "neighbours": "Shape cliffs",
}
_SHORTEST_LOSS = 1.02  # anything less is within the noise between runs


def _cell(text: str) -> str:
    """Keep a name or an error from ending its cell or row, or from opening a tag or a link."""
    return " ".join(text.splitlines()).replace("|", "\\|").replace("<", "&lt;").replace("](", "]\\(")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield ""
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(map(_cell, row)) + " |"


def _beside_roofline(case: dict[str, Any]) -> str:
    ratio, target = over_roofline(case), case["target"]
    return (
        f"{ratio:.2f}"
        if target is None
        else f"{ratio:.2f} ({target:g})"
        if ratio <= target
        else f"**{ratio:.2f}** ({target:g})"
    )


def _beside_baseline(case: dict[str, Any], name: str) -> str:
    baseline = case["peers"].get(name)
    if baseline is None or "failed" in baseline:
        return "" if baseline is None else "failed"
    return f"{baseline['time_us'] / case['time_us']:.2f}x, {number(baseline['peak_bytes'], MIB)}"


def _by_case(cases: list[dict[str, Any]]) -> Iterator[str]:
    baselines = list(dict.fromkeys(name for case in cases for name in case["peers"]))
    rows = (
        [
            case["name"],
            dimensions(case),
            number(case["time_us"]),
            _beside_roofline(case),
            number(case["peak_bytes"], MIB),
        ]
        + [_beside_baseline(case, name) for name in baselines]
        for case in cases
    )
    yield from _table(["Case", "Shape", "µs", "Over the roofline", "MiB", *baselines], rows)


def _by_dtype(cases: list[dict[str, Any]]) -> Iterator[str]:
    cells: dict[str, dict[str, str]] = {}
    for case in cases:
        baselines = "".join(f"; {name} {_beside_baseline(case, name).split(',')[0]}" for name in case["peers"])
        cells.setdefault(case["name"], {})[case["dtype"]] = _beside_roofline(case) + baselines
    dtypes = list(dict.fromkeys(case["dtype"] for case in cases))
    yield from _table(
        ["Over the roofline", *dtypes], ([name, *(row.get(d, "") for d in dtypes)] for name, row in cells.items())
    )


def _by_neighbour(cases: list[dict[str, Any]], results: dict[str, Any]) -> Iterator[str]:
    changes: dict[str, list[str]] = {}
    for case in cases:
        if base := target_checks.neighbour_of(case, results):
            ratio = over_roofline(case) / over_roofline(base)
            text = f"{ratio:.2f}" if ratio <= case["neighbour"]["limit"] else f"**{ratio:.2f}**"
            if case["shape"].get("length") == 10 * base["shape"].get("length", 0) and base["peak_bytes"]:
                text += f", with {case['peak_bytes'] / base['peak_bytes']:.1f} times the memory"
            changes.setdefault(base["name"], []).append(f"{case['name'].removeprefix(base['name'] + ': ')} {text}")
    rows = (
        [case["name"], dimensions(case), number(case["time_us"]), "; ".join(changes[case["name"]])]
        for case in cases
        if case["name"] in changes
    )
    yield from _table(["Case", "Shape", "µs", "Each neighbour's time for a byte, over this case's"], rows)


def _shortfalls(title: str, found: Sequence[target_checks.Miss]) -> Iterator[str]:
    rows = [[m.case["name"], dimensions(m.case), m.measure, f"{m.found:.2f}", f"{m.limit:.2f}"] for m in found]
    yield from ("", f"## {title}")
    yield from _table(["Case", "Shape", "Time over", "Found", "Target"], rows) if rows else ("", "None.")


def _host_times(results: dict[str, Any]) -> Iterator[str]:
    calls: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for case in target_checks.measured(results):
        if case["host_us"] and case["family"] not in ("training", "neighbours"):
            name = case["name"].split(",")[0]
            calls.setdefault((case["family"], "transform" if name.startswith(("n =", "13")) else name), []).append(case)

    def figures(cases: list[dict[str, Any]]) -> list[str]:
        over_plain = median(case["host_us"] / case.get("plain_host_us", results["plain_host_us"]) for case in cases)
        baseline_times = (
            [case["peers"][name]["host_us"] for name in target_checks.baseline_times(case)] for case in cases
        )
        quickest = [min(times) for times in baseline_times if times]
        own = number(median(case["host_us"] for case in cases))
        return [own, f"{over_plain:.1f}", number(median(quickest)) if quickest else ""]

    if results["plain_host_us"]:
        yield from ("", "## Host time", "", "Medians over a call's shapes.")
        rows = ([*key, *figures(cases)] for key, cases in calls.items())
        yield from _table(["Family", "Call", "µs", "Over `x + x`", "The quickest baseline, µs"], rows)


def _lines(results: dict[str, Any]) -> Iterator[str]:
    cases = target_checks.measured(results)
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items() if version)
    yield from (
        *("# Figures", "", "<!-- Written by `ridgeline show FILE --markdown`. -->", ""),
        f"{len(cases)} cases from one run on {results['device']}, {results['date']}, with {versions}.",
        *interruptions(results),
        f"The roofline is at {results['bandwidth_gb_s']:,.0f} GB/s. [Benchmarks](benchmarks.md) describes the cases.",
        "",
        "A target stands in brackets, and a miss in bold.",
        "A baseline's cell holds its time over Ridgeline's, then its peak MiB.",
    )
    if skipped := [case for case in results["cases"] if "skipped" in case]:
        yield from ("", "## Not measured")
        rows = ([case["name"], dimensions(case), case["skipped"].splitlines()[0]] for case in skipped)
        yield from _table(["Case", "Shape", "Why"], rows)
    if results.get("jobs"):
        yield from ("", "## Whole jobs")
        yield from _table(jobs.HEADER, map(jobs.cells, results["jobs"]))
        if not cases:
            return
    title = "Missed targets of operations" if results.get("jobs") else "Missed targets"
    yield from _shortfalls(title, [m for m in target_checks.misses(results) if m.case["family"] != "neighbours"])
    yield from _shortfalls(
        "Slower than a baseline", [m for m in target_checks.losses(results) if m.found >= _SHORTEST_LOSS]
    )
    for family in dict.fromkeys(case["family"] for case in cases):
        own = [case for case in cases if case["family"] == family]
        yield from ("", f"## {_TITLES.get(family, family)}")
        yield from (
            _by_neighbour(own, results)
            if family == "neighbours"
            else (_by_dtype if family == "hadamard" else _by_case)(own)
        )
    yield from _host_times(results)


def page(results: dict[str, Any]) -> str:
    return "\n".join(_lines(results)) + "\n"
