"""Draw a few cases of each family, and the worst losses, beside their baselines and the roofline."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ridgeline.bench import target_checks
from ridgeline.bench.report import dimensions

# By family and case. Of each, the largest shape in the first dtype is drawn.
_HEADLINES = {
    ("hyena", "block, 7 taps"): "Hyena block, 7 taps",
    ("hyena", "block, 128 taps"): "Hyena block, 128 taps",
    ("hyena", "block, 16 modes"): "Hyena block, 16 modes",
    ("training", "block, 16 modes, both passes"): "The same, forward and backward",
    ("hyena", "fft_conv, full length"): "FFT convolution, full length",
    ("mamba", "scan forward"): "Selective scan",
    ("mamba", "scan backward"): "Selective scan, backward",
    ("mamba", "conv forward"): "Causal convolution",
    ("nvfp4", "linear, 1 row"): "NVFP4 GEMV, 1 row",
    ("nvfp4", "linear, 16 rows"): "NVFP4 GEMM, 16 rows",
    ("mlp", "inference"): "Gated MLP",
    ("hadamard", "n = 4,096"): "Hadamard transform",
}
_LOSSES = 3
_OWN, _BASELINE, _WINNING_BASELINE = "#1f6fb2", "#9a9a9a", "#c8462f"


def _headlines(results: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    chosen, cases = [], target_checks.measured(results)
    for key, label in _HEADLINES.items():
        if same := [case for case in cases if (case["family"], case["name"]) == key]:
            shapes = [
                case
                for case in same
                if case["dtype"] == same[0]["dtype"] and bool(case["peers"]) == bool(same[0]["peers"])
            ]
            # With many rows the MLP's roofline says little, so it shows its first shape.
            chosen.append((label, shapes[0] if key[0] == "mlp" else max(shapes, key=lambda case: case["floor_us"])))
    return chosen or [(case["name"], case) for case in cases[: len(_HEADLINES)]]


def _losses(results: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The worst of each kind of call."""
    worst: dict[str, dict[str, Any]] = {}
    for loss in target_checks.losses(results):
        worst.setdefault(loss.case["name"].split(",")[0], loss.case)
    return [(f"{case['family']}: {case['name']}", case) for case in list(worst.values())[:_LOSSES]]


def save(results: dict[str, Any], path: Path) -> None:
    import matplotlib

    with matplotlib.rc_context({"text.parse_math": False}):  # a dollar in a name is text
        _draw(results, path)


def _draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, NullFormatter

    headlines, losses = _headlines(results), _losses(results)
    rows = headlines + losses
    figure = Figure(figsize=(10, 1.5 + 0.5 * len(rows)), layout="constrained")
    axes, lengths = figure.subplots(), [1.0]
    for row, (_, case) in enumerate(rows):
        bars = [(case["time_us"], "", _OWN)]
        if baseline_times := target_checks.baseline_times(case):
            name = min(baseline_times, key=baseline_times.__getitem__)
            bars.append(
                (baseline_times[name], name, _WINNING_BASELINE if baseline_times[name] < case["time_us"] else _BASELINE)
            )
        for i, (time_us, name, colour) in enumerate(bars):
            place, length = row + 0.36 * (i - (len(bars) - 1) / 2), time_us / case["floor_us"]
            axes.barh(place, length, 0.34, color=colour)
            axes.text(
                1.03 * length,
                place,
                f"{length:.{2 if length < 10 else 1}f}  {name}",
                va="center",
                size=9,
                color=colour if colour != _BASELINE else "#555555",
            )
            lengths.append(length)
    if losses:
        axes.axhline(len(headlines) - 0.5, color="black", linewidth=0.6)
        axes.text(
            0.99,
            len(headlines) - 0.4,
            "The worst losses",
            transform=axes.get_yaxis_transform(),
            ha="right",
            va="top",
            style="italic",
        )
    axes.axvline(1, color="black", linestyle="--", linewidth=0.9)
    axes.set(xscale="log", xlim=(0.7 * min(lengths), 2.6 * max(lengths)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_yticks(range(len(rows)), [f"{label}\n{dimensions(case)}" for label, case in rows], size=9)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(
        "Time over the roofline, on a log scale. At 1 a call takes only as long as its bytes or exponentials must."
    )
    axes.set_title(f"Ridgeline (blue) and its fastest baseline on {results['device']}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
