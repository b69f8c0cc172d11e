"""Score DNA with Evo 2, in vortex as it is and after `ridgeline.accelerate`.

Prints each record's log-likelihood, and the time and peak memory of its forward pass.
Needs `pip install ".[vortex]"`.
"""

from __future__ import annotations

import argparse
import json
import pickle
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from options import check_outputs, positive

import ridgeline

try:
    import evo2_model
    import fasta
    import yaml

    evo2_model.import_vortex()
except ImportError as missing:
    sys.exit(f'{missing}. In the Ridgeline checkout, run: pip install ".[vortex]"')

GIB = 2**30
MEMORY_FOR_7B = 30 * GIB
FP32_BASES = 8192  # fp32 products are slow, and the prefix of a causal model's logits stands alone


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path, metavar="FASTA", help="plain or gzipped")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--checkpoint", type=Path, help="Evo 2 weights; by default evo2_7b, if evo2 has downloaded it")
    source.add_argument("--random", choices=evo2_model.SIZES, help="use seeded random weights of this size")
    parser.add_argument("--config", type=Path, help="the vortex YAML file of a checkpoint other than evo2_7b.pt")
    parser.add_argument(
        "--lengths", type=positive, nargs="+", help="join the records, then cut or repeat them to these"
    )
    parser.add_argument("--repeats", type=positive, default=1, help="timed passes after the warm-up; the median counts")
    parser.add_argument("--check", action="store_true", help="also compare both sets of logits with vortex in fp32")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    arguments = parser.parse_args()
    if arguments.config and not arguments.checkpoint:
        parser.error("--config describes a checkpoint; give --checkpoint too")
    if arguments.checkpoint and not arguments.checkpoint.is_file():
        parser.error(f"there is no checkpoint file {arguments.checkpoint}")
    if arguments.checkpoint and not arguments.config and arguments.checkpoint.name != evo2_model.DEFAULT_CHECKPOINT:
        parser.error("only evo2_7b.pt's configuration is built in; give --config with a file from evo2/configs")
    checkpoint = None if arguments.random else arguments.checkpoint or evo2_model.find_checkpoint()
    check_outputs(parser, [arguments.json], [arguments.fasta, arguments.config, checkpoint])
    return arguments


def read_records(path: Path, lengths: list[int] | None) -> list[tuple[str, str]]:
    records = fasta.read(path)
    joined = "".join(bases for _, bases in records)
    if not joined:
        raise ValueError(f"{path} holds no bases")
    if not lengths:
        return records
    return [("joined" if n <= len(joined) else "repeated", (joined * (n // len(joined) + 1))[:n]) for n in lengths]


def build_model(arguments: argparse.Namespace, device: torch.device) -> tuple[Any, str]:
    checkpoint = None if arguments.random else arguments.checkpoint or evo2_model.find_checkpoint()
    if checkpoint:
        config = yaml.safe_load(arguments.config.read_bytes()) if arguments.config else evo2_model.settings("7b")
        try:
            return evo2_model.load(checkpoint, config), f"the checkpoint {checkpoint.name}"
        except (RuntimeError, ImportError, pickle.UnpicklingError) as error:
            raise ValueError(f"cannot load {checkpoint}: {error}") from None
    roomy = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= MEMORY_FOR_7B
    size = arguments.random or ("7b" if roomy else "tiny")
    return evo2_model.random(evo2_model.settings(size)), f"seeded random weights ({size}), so the scores mean nothing"


def measure(model: Any, tokens: torch.Tensor, repeats: int) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return the logits, on the CPU, and the figures of one forward pass."""
    gpus = range(torch.cuda.device_count() if tokens.is_cuda else 0)
    seconds = []
    for _ in range(1 + repeats):  # the first pass compiles, and vortex tunes its kernels at every new length
        logits = None
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        start = time.perf_counter()
        logits = model(tokens)[0][0]
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        seconds.append(time.perf_counter() - start)
    peak = sum(torch.cuda.max_memory_allocated(gpu) for gpu in gpus) if gpus else None
    likelihood = -torch.nn.functional.cross_entropy(logits[:-1].float(), tokens[0, 1:], reduction="sum").item()
    return logits.cpu(), {"log_likelihood": likelihood, "seconds": statistics.median(seconds[1:]), "peak_bytes": peak}


def relative_rms(logits: torch.Tensor, other: torch.Tensor) -> float:
    return float((logits.double() - other.double()).norm() / other.double().norm())


def logits_in_fp32(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    weights = [(weight, weight.dtype) for weight in model.parameters()]
    for weight, _ in weights:
        weight.data = weight.data.float()
    logits = model(tokens)[0][0].cpu()
    for weight, dtype in weights:
        weight.data = weight.data.to(dtype)
    return logits


def score(model: Any, tokens: torch.Tensor, repeats: int, check: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    logits = {}
    ridgeline.restore(model)
    exact = logits_in_fp32(model, tokens[:, :FP32_BASES]) if check else None
    for name, prepare in (("vortex", ridgeline.restore), ("ridgeline", ridgeline.accelerate)):
        prepare(model)
        try:
            logits[name], figures = measure(model, tokens, repeats)
        except torch.OutOfMemoryError:
            found[name] = None
            print(f"  {name:<10} out of memory")
            continue
        found[name] = figures
        line = f"  {name:<10} log-likelihood {figures['log_likelihood']:,.1f}, {figures['seconds']:.3f} s"
        line += "" if figures["peak_bytes"] is None else f", peak {figures['peak_bytes'] / GIB:.1f} GiB"
        if exact is not None:
            figures["error_against_fp32"] = relative_rms(logits[name][:FP32_BASES], exact)
            line += f", logits {figures['error_against_fp32']:.2%} from fp32"
        print(line, flush=True)
    if len(logits) == 2:
        found["logit_difference"] = relative_rms(logits["ridgeline"], logits["vortex"])
        speed = found["vortex"]["seconds"] / found["ridgeline"]["seconds"]
        print(f"  {speed:.2f}x the speed; the logits differ by {found['logit_difference']:.2%} (relative RMS)")
    return found


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with evo2_model.vortex_on(device), torch.no_grad():
        try:
            records = read_records(arguments.fasta, arguments.lengths)
            model, source = build_model(arguments, device)
        except (OSError, ValueError, yaml.YAMLError) as error:
            sys.exit(f"error: {error}")
        gpu = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
        print(f"Model: {source}.")
        print(f"Device: {gpu}" + (", with vortex's own kernels on." if device.type == "cuda" else "; no peak memory."))
        print(ridgeline.accelerate(model))

        scores = []
        for name, bases in records:
            print(f"\n{name}: {len(bases):,} bases", flush=True)
            if len(bases) < 2:
                print("  too short to score")
                continue
            tokens = torch.tensor([list(bases.encode())], device=device)
            scores.append(
                {"name": name, "bases": len(bases), **score(model, tokens, arguments.repeats, arguments.check)}
            )
    if arguments.json:
        setting = {"format": 1, "device": gpu, "torch": torch.__version__, "model": source}
        arguments.json.write_text(json.dumps({**setting, "records": scores}, indent=1) + "\n")


if __name__ == "__main__":
    main()
