"""Train a transformers Mamba on the bytes of a text and generate from it, before and after `ridgeline.accelerate`.

The weights are seeded and random. Before, transformers uses mamba-ssm and causal-conv1d if they are installed, and
else its PyTorch fallback. Needs `pip install ".[transformers]"`.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from options import check_outputs, import_transformers, positive

import ridgeline

transformers = import_transformers()

GIB = 2**30
SIZES = {
    "130m": {"hidden_size": 768, "num_hidden_layers": 24, "vocab_size": 50280},
    "1.4b": {"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 50280},
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, metavar="TEXT", help="any file; each byte is a token")
    parser.add_argument("--size", choices=SIZES, default="130m")
    parser.add_argument("--batch", type=positive, default=1, help="of training; generation has one sequence")
    parser.add_argument("--length", type=positive, default=256, help="of the training sequences and of the prompt")
    parser.add_argument("--steps", type=positive, default=5, help="to time, after one that warms up")
    parser.add_argument("--new-tokens", type=positive, default=64, help="to time, after the first")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    arguments = parser.parse_args(argv)
    check_outputs(parser, [arguments.json], [arguments.text])
    return arguments


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(model: Any, batches: torch.Tensor) -> dict[str, Any]:
    """Take AdamW steps on float32 weights under bf16 autocast."""
    optimiser, device = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True), model.device
    losses, times = [], [clock(device)]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for batch in batches:
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        times.append(clock(device))
    seconds = statistics.median(end - start for start, end in pairwise(times[1:]))
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else None
    return {"step_seconds": seconds, "peak_bytes": peak, "losses": losses}


def generate(model: Any, prompt: torch.Tensor, new_tokens: int) -> dict[str, Any]:
    """Decode greedily in bf16."""
    model.eval().bfloat16()

    def seconds(tokens: int) -> float:
        start = clock(model.device)
        model.generate(prompt, max_new_tokens=tokens, do_sample=False)
        return clock(model.device) - start

    seconds(2)
    prefill = seconds(1)
    return {"prefill_seconds": prefill, "decode_tokens_a_second": new_tokens / (seconds(1 + new_tokens) - prefill)}


def measure(prepare: Callable[[Any], Any], batches: torch.Tensor, arguments: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    with batches.device:
        model = transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES[arguments.size], eos_token_id=None))
    prepare(model)
    return train(model, batches) | generate(model, batches[0, :1], arguments.new_tokens)


def describe(run: dict[str, Any], tokens: int) -> str:
    peak = "" if run["peak_bytes"] is None else f", peak {run['peak_bytes'] / GIB:.1f} GiB"
    seconds = run["step_seconds"]
    return (
        f"  training    {1e3 * seconds:,.0f} ms a step, {tokens / seconds:,.0f} tokens/s{peak}\n"
        f"  loss        {run['losses'][0]:.3f} -> {run['losses'][-1]:.3f}\n"
        f"  generation  prefill {1e3 * run['prefill_seconds']:,.1f} ms, {run['decode_tokens_a_second']:,.1f} tokens/s"
    )


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        text = torch.tensor(list(arguments.text.read_bytes()), device=device)
    except OSError as error:
        sys.exit(f"error: {error}")
    if len(text) < arguments.length:
        sys.exit(f"error: {arguments.text} has {len(text):,} bytes, fewer than --length")
    windows = text.unfold(0, arguments.length, 1)
    starts = torch.randint(
        len(windows), (1 + arguments.steps, arguments.batch), generator=torch.Generator().manual_seed(0)
    )

    gpu = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"Mamba {arguments.size} with random weights on {gpu}, batch {arguments.batch}, length {arguments.length:,}.")
    before = "transformers with mamba-ssm" if importlib.util.find_spec("mamba_ssm") else "transformers"
    runs = []
    for name, prepare in ((before, ridgeline.restore), ("ridgeline", ridgeline.accelerate)):
        print(name, flush=True)
        try:
            runs.append({"name": name, **measure(prepare, windows[starts], arguments)})
            print(describe(runs[-1], arguments.batch * arguments.length))
        except torch.OutOfMemoryError:
            runs.append({"name": name, "failed": "out of memory"})
            print("  out of memory")
    if arguments.json:
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        sizes = {name: getattr(arguments, name) for name in ("size", "batch", "length", "new_tokens")}
        arguments.json.write_text(
            json.dumps({"format": 1, "device": gpu, **versions, **sizes, "runs": runs}, indent=1) + "\n"
        )


if __name__ == "__main__":
    main()
