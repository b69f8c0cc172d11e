"""`ridgeline compare`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ridgeline.cli import model_options
from ridgeline.models.evo2.jobs import compare

HELP = "measure on your own sequences what --weights or --fp8 all costs Evo 2, beside the dense model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sequences", type=Path, metavar="FASTA", help="plain or gzipped")
    parser.add_argument("--bases", type=int, default=2**16, metavar="N", help="from the file's start (%(default)s)")
    parser.add_argument("--dense-device", metavar="DEVICE", help="for the dense model, such as cpu or cuda:0,cuda:1")
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    choice = model_options.choice(arguments)
    found = compare.compare(choice, arguments.sequences, arguments.bases, arguments.dense_device)
    print(
        f"Loss on {found.terms:,} bases: {found.dense_loss:.4f} dense, {found.loss:.4f} {choice.weights or 'fp8 all'}"
    )
    print(f"KL divergence from the dense model: {found.divergence:.3g} nats a base")
    print(f"A base's log-probability moves by {found.movement:.3g} (RMS)")
    print(f"The likeliest token is the same at {found.agreement:.1%} of the bases")
    return 0
