"""Profile each whole job once, and write the share of its time that each kernel takes.

python benchmarks/kernel_shares.py benchmarks/results/h200-kernel-shares.json
"""

from __future__ import annotations

import argparse
import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import ridgeline
from ridgeline.bench import generation, results
from ridgeline.bench.jobs import Contender, Job, Prepared
from ridgeline.bench.run import FAMILIES

FORMAT = 1
# One of each kind. The long jobs are left out, since they are mostly the libraries' attention.
JOBS = {
    "evo2": ["score 8 x 8,192", "score 8 x 8,192, fp8='all'", "3 alleles at 2 sites, windows of 8,192"],
    "generation": [
        "Evo 2, 1 prompt",
        "Evo 2, 16 prompts",
        "Llama",
        "Llama, NVFP4",
        "Mamba",
        "Llama, NVFP4, prefill of 2,048",
    ],
    "finetune": ["train all weights, 4 x 8,192", "train LoRA, 1 x 8,192"],
    "experts": ["Qwen3-MoE, NVFP4"],
    "ssd": ["train, 8 x 2,048"],
}
IDLE, GEMMS, ATTENTION, OTHERS = "idle", "library GEMMs", "library attention", "other PyTorch kernels"
LIBRARY_WORDS = {ATTENTION: ("sdpa", "flash", "fmha"), GEMMS: ("nvjet", "gemm", "gemv", "cublas", "cutlass")}


def mamba_training(device: torch.device) -> Prepared:
    """The step of `examples/mamba_speed.py`, which is no job of the benchmark's."""
    model = generation.random_model(device, "Mamba").float().train()
    ridgeline.accelerate(model)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens = torch.randint(model.config.vocab_size, (4, 2048), device=device)

    @torch.enable_grad()
    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return Prepared(Contender(step, 0), lambda _: {}, {})


def jobs(device: torch.device) -> Iterator[tuple[str, Job]]:
    for family, names in JOBS.items():
        yield from ((family, job) for job in FAMILIES[family](device, False) if job.name in names)
    yield "mamba", Job("train, 4 x 2,048", "1.4b", lambda: mamba_training(device), {})


def label(kernel: str) -> str:
    if kernel.startswith("ridgeline_"):
        return kernel.removeprefix("ridgeline_")
    return next((kind for kind, words in LIBRARY_WORDS.items() if any(x in kernel.lower() for x in words)), OTHERS)


def shares(launches: Iterable[tuple[int, int, str]]) -> dict[str, Any]:
    """Take each launch's start, end and name. Launches overlap under PDL, so each counts from the end of the last."""
    ordered = sorted(launches)
    nanoseconds, counts, reached = Counter[str](), Counter[str](), ordered[0][0]
    for start, end, name in ordered:
        nanoseconds[IDLE] += max(start - reached, 0)
        nanoseconds[name] += max(end - max(start, reached), 0)
        counts[name] += 1
        reached = max(reached, end)
    total = nanoseconds.total()
    kernels = {name: {"share": own / total, "launches": counts[name]} for name, own in nanoseconds.most_common()}
    return {"time_s": total / 1e9, "kernels": kernels}


def profile(job: Job) -> dict[str, Any]:
    run = job.prepare().own.run
    run()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    # The profiler's own `events` would build a tree of Python objects for a generation's 100,000 launches.
    events = profiler.profiler.kineto_results.events()
    on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
    return shares((event.start_ns(), event.end_ns(), label(event.name())) for event in on_gpu)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    if not torch.cuda.is_available():
        parser.exit(1, "this needs an NVIDIA GPU\n")
    device, rows = torch.device("cuda", 0), list[dict[str, Any]]()
    found = {"format": FORMAT, "device": results.device_name(device), "versions": results.versions(), "profiles": rows}
    for family, job in jobs(device):
        rows.append({"family": family, "name": job.name, "model": job.model} | profile(job))
        print(f"{family}: {job.name}, {rows[-1]['time_s']:.3f} s", flush=True)
        results.save(found, output)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
