"""`ridgeline embed`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ridgeline.cli import model_options
from ridgeline.models.evo2.jobs.embed import EmbedJob

HELP = "give each record of a FASTA file a vector from a layer of Evo 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sequences", type=Path, metavar="FASTA", help="plain or gzipped")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="ends in .safetensors")
    parser.add_argument(
        "--layer", action="append", required=True, metavar="NAME", help="such as blocks.28.mlp.l3; may be repeated"
    )
    parser.add_argument("--pool", choices=("mean", "last"), default="mean", help="over the bases (%(default)s)")
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    job = EmbedJob(arguments.sequences, arguments.output, arguments.layer, pool=arguments.pool)
    return model_options.run(job, arguments)
