"""Train a small hybrid of Hyena, Mamba and gated MLPs to predict the next base of packed genomes.

Every eighth record is held out. Prints the losses in nats a base, and plots them.
Needs `pip install ".[examples]"`.
"""

from __future__ import annotations

import argparse
import json
import math
import random
import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from options import check_outputs, positive
from rich.progress import Progress
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from ridgeline.io.sequences import read as read_fasta

try:
    import dna_model
    from dna_model import BASES, START, UNKNOWN
    from matplotlib.figure import Figure
except ImportError as missing:
    sys.exit(f'{missing}. In the Ridgeline checkout, run: pip install ".[examples]"')

HELD_OUT_EVERY = 8
MOST_HELD_OUT_BATCHES = 8
EVALUATIONS = 10
WARM_UP_SHARE = 0.1
TOKENS = bytes(BASES.index(c) if c in BASES else UNKNOWN for c in (chr(i).replace("U", "T") for i in range(256)))


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path, metavar="FASTA", help="plain or gzipped")
    parser.add_argument("--steps", type=positive, default=150, help="of the optimiser (%(default)s)")
    parser.add_argument("--bases", type=positive, default=16384, help="in a step; longer records are cut (%(default)s)")
    parser.add_argument("--width", type=positive, default=64, help="of the model, a multiple of 16 (%(default)s)")
    parser.add_argument("--learning-rate", type=float, default=3e-3, help="at its peak (%(default)s)")
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    parser.add_argument("--compare", action="store_true", help="also train the model on the reference operations")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"), metavar="FILE", help="(%(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the losses to FILE")
    arguments = parser.parse_args()
    if arguments.width % dna_model.CHANNELS_IN_A_GROUP:
        parser.error(f"--width is {arguments.width}, expected a multiple of {dna_model.CHANNELS_IN_A_GROUP}")
    if not 0 < arguments.learning_rate < math.inf:
        parser.error(f"--learning-rate is {arguments.learning_rate}, expected a positive number")
    if arguments.plot.suffix[1:].lower() not in Figure().canvas.get_supported_filetypes():
        parser.error(f"--plot is {arguments.plot}, expected a name that ends in .png, .svg or .pdf")
    check_outputs(parser, [arguments.plot, arguments.json], [arguments.fasta])
    return parser, arguments


def split(records: Sequence[str], longest: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return the sequences to train on and those held out. A single record gives up its last eighth."""
    genomes = [torch.frombuffer(bytearray(r.encode().translate(TOKENS)), dtype=torch.uint8) for r in records if r]
    if len(genomes) == 1:
        genomes = list(genomes[0].tensor_split([len(genomes[0]) - len(genomes[0]) // HELD_OUT_EVERY]))
    parts: tuple[list[Tensor], list[Tensor]] = ([], [])
    for from_the_end, genome in enumerate(reversed(genomes)):
        parts[from_the_end % HELD_OUT_EVERY == 0].extend(p for p in genome.split(longest) if (p != UNKNOWN).any())
    if not all(parts):
        raise ValueError("it has too few known bases to train on some and hold out others")
    return parts


def packed(sequences: Sequence[Tensor], bases: int) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    room = bases
    for sequence in sequences:
        if len(sequence) > room:
            yield batch
            batch, room = [], bases
        batch.append(sequence)
        room -= len(sequence)
    yield batch


def shuffled(sequences: Sequence[Tensor], bases: int, seed: int) -> Iterator[list[Tensor]]:
    generator = random.Random(seed)
    while True:
        yield from packed(generator.sample(sequences, len(sequences)), bases)


def summed_loss(model: Any, batch: Sequence[Tensor], bf16: bool) -> Tensor:
    device = model.head.weight.device
    inputs = torch.cat([pad(sequence[:-1], (1, 0), value=START) for sequence in batch]).to(device).long()
    cu_seqlens = torch.tensor([0, *accumulate(map(len, batch))], device=device)
    with torch.autocast(device.type, torch.bfloat16, bf16):
        logits = model(inputs, cu_seqlens)
    return cross_entropy(
        logits.float(), torch.cat(list(batch)).to(device).long(), ignore_index=UNKNOWN, reduction="sum"
    )


def base_counts(sequences: Sequence[Tensor]) -> Tensor:
    return sum(
        (torch.bincount(s, minlength=UNKNOWN)[:UNKNOWN] for s in sequences), torch.zeros(UNKNOWN, dtype=torch.float64)
    )


def train(
    name: str, model: Any, training: list[Tensor], held_out: list[list[Tensor]], arguments: Any
) -> dict[str, Any]:
    """Return the training loss of every step, and the held-out loss by step."""
    steps, losses, held_out_losses = arguments.steps, [], {}
    optimiser = torch.optim.AdamW(model.parameters(), arguments.learning_rate, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (WARM_UP_SHARE * steps), 1 - step / steps)
    )
    held_out_bases = float(sum(base_counts(batch).sum() for batch in held_out))
    with Progress(transient=True) as bar:
        batches = shuffled(training, arguments.bases, arguments.seed)
        for step in bar.track(range(1, steps + 1), description=name):
            batch = next(batches)
            loss = summed_loss(model, batch, arguments.bf16) / float(base_counts(batch).sum())
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            model.keep_stable()
            losses.append(loss.item())
            if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
                with torch.no_grad():
                    total = sum(summed_loss(model, batch, arguments.bf16).item() for batch in held_out)
                held_out_losses[step] = total / held_out_bases
                print(
                    f"{name}, step {step}/{steps}: training {losses[-1]:.4f}, held out {held_out_losses[step]:.4f}",
                    flush=True,
                )
    return {"training": losses, "held_out": held_out_losses}


def plot(runs: dict[str, Any], baseline: float, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, run), colour, line in zip(runs.items(), ("C0", "C1"), ("o-", "x--"), strict=False):
        axes.plot(
            range(1, len(run["training"]) + 1), run["training"], color=colour, alpha=0.35, label=f"{name}, training"
        )
        axes.plot(*zip(*run["held_out"].items(), strict=True), line, color=colour, label=f"{name}, held out")
    axes.axhline(baseline, color="grey", linestyle=":", label="base frequencies, held out")
    axes.set(xlabel="step", ylabel="loss (nats a base)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=150)


def main() -> None:
    parser, arguments = parse_arguments()
    try:
        records = [record.bases.decode() for record in read_fasta(arguments.fasta)]
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    try:
        training, others = split(records, arguments.bases)
    except ValueError as error:
        parser.error(f"{arguments.fasta}: {error}")
    held_out = list(packed(others, arguments.bases))[:MOST_HELD_OUT_BATCHES]
    seen, unseen = base_counts(training), base_counts([sequence for batch in held_out for sequence in batch])
    baseline = float(-(unseen * ((seen + 1) / (seen + 1).sum()).log()).sum() / unseen.sum())

    torch.manual_seed(arguments.seed)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
    models = {"Ridgeline": dna_model.Model(arguments.width).to(device)}
    if arguments.compare:  # the references need float64, which MPS lacks
        models["reference"] = dna_model.reference_twin(models["Ridgeline"]).to(
            "cpu" if device.type == "mps" else device
        )
    size = sum(parameter.numel() for parameter in models["Ridgeline"].parameters())
    print(f"{size:,} parameters on {device}; {seen.sum():,.0f} bases to train on and {unseen.sum():,.0f} held out")
    runs = {name: train(name, model, training, held_out, arguments) for name, model in models.items()}

    finals = ", ".join(f"{name} {run['held_out'][arguments.steps]:.4f}" for name, run in runs.items())
    print(f"Held-out loss: {finals}, base frequencies {baseline:.4f}")
    if arguments.json:
        arguments.json.write_text(json.dumps({"base_frequencies": baseline, "runs": runs}, indent=1) + "\n")
    plot(runs, baseline, arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
