"""`ridgeline generate`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ridgeline.cli import model_options
from ridgeline.generation import Sampling
from ridgeline.models.evo2.jobs.generate import GenerateJob

HELP = "continue each record of a FASTA file with Evo 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", type=Path, metavar="FASTA", help="a record may start with a |taxonomy tag|")
    model_options.add_output_argument(parser, "FASTA")
    parser.add_argument("--length", type=int, default=500, metavar="N", help="of each new sequence (%(default)s)")
    parser.add_argument("--samples", type=int, default=1, metavar="N", help="from each prompt (%(default)s)")
    parser.add_argument("--with-prompt", action="store_true", help="write each prompt's bases before the new ones")
    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (%(default)s)")
    sampling.add_argument("--top-k", type=int, default=4, metavar="K", help="0 keeps all (%(default)s)")
    sampling.add_argument("--top-p", type=float, default=1.0, metavar="P", help="1 keeps all (%(default)s)")
    sampling.add_argument("--alphabet", default="ACGT", help="the letters that may be drawn (%(default)s)")
    sampling.add_argument("--seed", type=int, default=0, metavar="N", help="change it for other samples (%(default)s)")
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    sampling = Sampling(temperature=arguments.temperature, top_k=arguments.top_k, top_p=arguments.top_p)
    options = {name: getattr(arguments, name) for name in ("samples", "seed", "alphabet", "with_prompt")}
    job = GenerateJob(arguments.prompts, arguments.output, arguments.length, sampling, **options)
    return model_options.run(job, arguments)
