"""Show results as tables."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ridgeline.bench import jobs, target_checks

MIB = 2**20
_DTYPES = {"bfloat16": "", "float16": ", fp16", "float32": ", fp32"}
_FEWEST_FOR_A_MEAN = 3
_COLUMNS = ("case", "route", "error", "µs", "roofline", "x roofline", "target", "MiB")


def number(value: float | None, unit: float = 1) -> str:
    return "-" if value is None else f"{value / unit:,.{int(value / unit < 100)}f}"


def dimensions(case: dict[str, Any]) -> str:
    """Return a case's shape in short, with what is usual left out."""
    shape = case["shape"]
    axes = [
        f"{size:,}"
        for name, size in shape.items()
        if name not in ("groups", "states") and (name, size) != ("matrices", 1)
    ]
    states = f", N = {shape['states']}" if case["name"].startswith("scan") and shape.get("states", 16) != 16 else ""
    return " x ".join(axes) + states + _DTYPES.get(case["dtype"], f", {case['dtype']}")


def _setting(case: dict[str, Any]) -> str:
    shape = case["shape"]
    if "intermediate" in shape or "heads" in shape:
        return f"{case['family']}: {case['dtype']}, " + ", ".join(f"{name} {size:,}" for name, size in shape.items())
    if "tokens" in shape:
        return f"{case['family']}: {case['dtype']}, {shape['tokens']:,} tokens, width {shape['width']:,}"
    if "width" in shape:
        return f"{case['family']}: {case['dtype']}, 2^{math.log2(shape['rows'] * shape['width']):.0f} values"
    if "outputs" in shape:
        matrices = f"{shape['matrices']:,} matrices of " if shape["matrices"] > 1 else ""
        return f"{case['family']}: {case['dtype']}, {matrices}{shape['outputs']:,} x {shape['inputs']:,}"
    batch = f"batch {shape['batch']:,}, " if shape["batch"] > 1 else ""
    states = f", {shape['states']} states" if "states" in shape else ""
    return (
        f"{case['family']}: {case['dtype']}, {batch}{shape['channels']:,} channels, length {shape['length']:,}{states}"
    )


def _rows(case: dict[str, Any]) -> list[list[str | Text]]:
    if "skipped" in case:
        return [[case["name"], Text("FAILED", "bold red") if case.get("failed") else f"skipped: {case['skipped']}"]]
    error, ratio, target = case["error"], case["time_us"] / case["floor_us"], case["target"]
    rows: list[list[str | Text]] = [
        [
            *(case["name"], case["route"], f"{error['rms']:.1e}" if error["passes"] else Text("WRONG", "bold red")),
            *(number(case["time_us"]), number(case["floor_us"]), f"{ratio:.2f}"),
            "" if target is None else f"{target:g}" if ratio <= target else Text(f"over {target:g}", "yellow"),
            number(case["peak_bytes"], MIB),
        ]
    ]
    for name, baseline in case["peers"].items():
        if "failed" in baseline:
            rows.append([f"  {name}: failed"])
        else:
            relative, least = baseline["time_us"] / case["time_us"], case.get("peer_target")
            goal: str | Text = "" if least is None else f"{least:.2f}x"
            if least is not None and relative < least:
                goal = Text(f"under {goal}", "yellow")
            times = (number(baseline["time_us"]), "", f"{baseline['time_us'] / case['floor_us']:.1f}", goal)
            rows.append([f"  {name}: {relative:.2f}x", "", "", *times, number(baseline["peak_bytes"], MIB)])
    return rows


def _means(results: dict[str, Any]) -> Iterator[str]:
    """Compare with each baseline over the shapes on which a case ran."""
    ratios: dict[tuple[str, str], list[float]] = {}
    for case in results["cases"]:
        for name, baseline in case.get("peers", {}).items():
            if "failed" not in baseline:
                ratios.setdefault((case["name"], name), []).append(baseline["time_us"] / case["time_us"])
    for (case, baseline), found in ratios.items():
        if len(found) >= _FEWEST_FOR_A_MEAN:
            mean = f"{geometric_mean(found):.2f}x the time by geometric mean"
            yield f"{case}, {len(found)} shapes: {baseline} takes {mean}, and at least {min(found):.2f}x."


def interruptions(results: dict[str, Any]) -> Iterator[str]:
    if resumed := results.get("resumed"):
        yield f"The run was made in {resumed + 1} parts."
    if unreached := results.get("unreached"):
        yield f"The run was stopped with {unreached} of its cases left."


def _show_cases(results: dict[str, Any], console: Console) -> None:
    console.print(
        f"The roofline is a case's bytes at {results['bandwidth_gb_s']:,.0f} GB/s, an elementwise kernel's rate."
    )
    if any(case["name"].startswith("scan") for case in results["cases"]):
        console.print("On a GPU, a scan's roofline is the time of its exponentials where that is longer.")
    if any(case["family"] == "mlp" for case in results["cases"]):
        console.print("An MLP with many rows is bound by its GEMMs instead, so compare it with the bare products.")
    console.print("The error is the relative RMS against float64. MiB is the peak, the output included.")
    console.print("After a baseline's name stands its time over Ridgeline's.")
    for setting, cases in groupby(results["cases"], _setting):
        part = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
        for position, name in enumerate(_COLUMNS):
            part.add_column(name, justify="left" if position < 2 else "right", min_width=23 if position == 0 else 6)
        for case in cases:
            for position, row in enumerate(_rows(case)):
                part.add_row(*row, style="dim" if position else None)
        console.print(Text(f"\n{setting}", "bold"), part)

    if means := list(_means(results)):
        console.print("", *means, sep="\n")
    for case in results["cases"]:
        for name, baseline in case.get("peers", {}).items():
            if "failed" in baseline:
                console.print(f"{name} failed on {case['name']} ({_setting(case)}): {baseline['failed']}")
    if misses := target_checks.misses(results):
        console.print("\nMissed targets, the furthest first", style="bold")
    for case, measure, found, limit in misses:
        console.print(f"{case['name']} ({dimensions(case)}): {found:.2f} times {measure}, against {limit:.2f}.")
    host = sorted(case["host_us"] for case in results["cases"] if case.get("host_us"))
    if host:
        plain = results["plain_host_us"]
        console.print(f"\nMedian host time of an eager call: {host[len(host) // 2]:.0f} µs ({plain:.0f} µs for x + x).")


def _show_jobs(results: dict[str, Any], console: Console) -> None:
    table = Table(*jobs.HEADER, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for job in results["jobs"]:
        table.add_row(*map(Text, jobs.cells(job)))
    console.print(Text("\nWhole jobs, with random weights. GiB is the peak, the weights included.", "bold"), table)


def show(results: dict[str, Any], *, quiet: bool = False) -> None:
    console = Console(markup=False, emoji=False, highlight=False, quiet=quiet)  # names from a file are text
    console.print(Text.assemble((results["device"], "bold"), f", PyTorch {results['versions']['torch']}"))
    if results["cases"]:
        _show_cases(results, console)
    if results.get("jobs"):
        _show_jobs(results, console)
    for line in interruptions(results):
        console.print(f"\n{line}")
