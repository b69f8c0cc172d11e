"""Draw the README's chart: every stored whole job that has a rival, as that rival's time over Ridgeline's.

python benchmarks/chart_of_jobs.py docs/reference/jobs.png
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from ridgeline.bench import results

RESULTS = Path(__file__).parent / "results"

# The results file, the job in it, and the label. Of a job's rivals, the fastest is drawn.
JOBS = [
    ("evo2", "score 8 x 8,192", "Evo 2 7B: score 8 x 8,192 bases"),
    ("evo2", "score 8 x 8,192, fp8='all'", "The same in FP8, less accurately"),
    ("evo2", "3 alleles at 2 sites, windows of 8,192", "Evo 2 7B: score variants"),
    ("generation", "Evo 2, 1 prompt", "Evo 2 7B: generate from 1 prompt"),
    ("generation", "Evo 2, 16 prompts", "Evo 2 7B: generate from 16 prompts"),
    ("generation", "Llama", "Llama 8B: generate"),
    ("generation", "Llama, NVFP4", "Llama 8B in 4 bits: generate"),
    ("generation", "Llama, NVFP4, prefill of 2,048", "Llama 8B in 4 bits: read 2,048 tokens"),
    ("generation", "Mamba", "Mamba 1.4B: generate"),
    ("experts", "Qwen3-MoE, NVFP4", "Qwen3-30B-A3B in 4 bits: generate"),
    ("ssd", "train, 8 x 2,048", "Mamba-2 1.3B: a training step"),
]
RIVALS = {
    "compiled static cache": "the same model with a compiled static cache",
    "transformers": "the same model's stock loop",
    "accelerated, dense": "the accelerated model in bf16",
}
WIN, LOSS = "#1f6fb2", "#c8462f"


class Bar(NamedTuple):
    label: str
    speed_up: float
    rival: str


def bar_of_job(family: str, name: str, label: str) -> Bar:
    (job,) = (job for job in results.load(RESULTS / f"h200-{family}.json")["jobs"] if job["name"] == name)
    # vortex after `accelerate` is Ridgeline too.
    times = {rival: cost["time_s"] for rival, cost in job["peers"].items() if rival != "vortex, accelerated"}
    rival = min(times, key=times.__getitem__)
    return Bar(label, times[rival] / job["time_s"], RIVALS.get(rival, rival))


def bars() -> list[Bar]:
    theirs, ours = json.loads((RESULTS / "h200-mamba-1.4b-long.json").read_text())["runs"]
    mamba = Bar("Mamba 1.4B: a training step", theirs["step_seconds"] / ours["step_seconds"], "mamba-ssm")
    return [*(bar_of_job(*job) for job in JOBS), mamba]


def draw(rows: list[Bar], path: Path) -> None:
    figure = Figure(figsize=(10, 1.2 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (_, speed_up, rival) in enumerate(rows):
        colour = WIN if speed_up > 1 else LOSS
        axes.barh(place, speed_up - 1, 0.66, left=1, color=colour)
        text = f"{speed_up:.{2 if speed_up < 10 else 0}f}x {rival}"
        axes.text(1.04 * max(speed_up, 1), place, text, va="center", size=9, color=colour)
    axes.axvline(1, color="black", linewidth=0.9)
    axes.set(xscale="log", xlim=(0.8, 12 * max(row.speed_up for row in rows)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("Speed over the fastest rival that was timed, on a log scale. Red is a loss.")
    axes.set_title("Whole jobs on one NVIDIA H200, with random weights", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    draw(bars(), parser.parse_args().output)
