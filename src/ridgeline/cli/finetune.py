"""`ridgeline finetune`."""

from __future__ import annotations

import argparse
from dataclasses import fields
from pathlib import Path

from ridgeline.cli import model_options
from ridgeline.cli.progress import TrainingProgress, job_progress
from ridgeline.models.evo2.training.options import Training
from ridgeline.models.evo2.training.run import Run

HELP = "fine-tune Evo 2 on the records of a FASTA file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sequences", type=Path, metavar="FASTA", help="plain or gzipped")
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER", required=True, help="for the result and the log")
    data = parser.add_argument_group("the data")
    data.add_argument("--length", type=int, metavar="N", help="the most bases of a window (8192)")
    data.add_argument("--one-strand", dest="both_strands", action="store_false", help="leave out reverse complements")
    data.add_argument("--repeat-weight", type=float, metavar="W", help="in the loss, of a base in lower case (1)")
    held = data.add_mutually_exclusive_group()
    held.add_argument("--held-out", type=float, metavar="SHARE", help="of the records, for validation (0.05)")
    held.add_argument("--validation", type=Path, metavar="FASTA", help="records to hold out instead")
    steps = parser.add_argument_group("the training")
    steps.add_argument("--method", choices=("lora", "full"), help="adapters, the default, or all weights")
    steps.add_argument("--rank", type=int, metavar="N", help="of the adapters (16)")
    steps.add_argument("--batch-size", type=int, metavar="N", help="windows of a step, over all GPUs (4)")
    steps.add_argument("--epochs", type=int, metavar="N", help="passes over the records (1)")
    steps.add_argument("--steps", type=int, metavar="N", help="in place of --epochs")
    steps.add_argument("--learning-rate", type=float, metavar="RATE", help="2e-4 for LoRA, and 1e-5 for all weights")
    steps.add_argument("--seed", type=int, metavar="N", help="of the adapters, the held-out records and the order (0)")
    steps.add_argument("--save-every", type=int, default=100, metavar="N", help="steps (%(default)s)")
    steps.add_argument("--context-parallel", type=int, default=1, metavar="N", help="ranks that share each window (1)")
    steps.add_argument(
        "--checkpointing", action=argparse.BooleanOptionalAction, help="recompute all blocks; by default as must be"
    )
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    given = {field.name: getattr(arguments, field.name) for field in fields(Training)}
    options = Training(**{name: value for name, value in given.items() if value is not None})
    paths = arguments.sequences, arguments.validation, arguments.output
    rest = arguments.save_every, arguments.context_parallel, arguments.checkpointing
    with job_progress("ridgeline finetune", TrainingProgress) as shown:
        Run(model_options.choice(arguments), *paths, options, *rest)(shown.step, shown.notice)
    return 0
