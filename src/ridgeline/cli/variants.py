"""`ridgeline variants`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ridgeline.cli import model_options
from ridgeline.models.evo2.jobs.variants import VariantsJob

HELP = "give each variant its change in log-likelihood under Evo 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("genome", type=Path, metavar="FASTA", help="the reference, plain or gzipped")
    parser.add_argument("calls", type=Path, metavar="VARIANTS", help="VCF, or a table of chrom, pos, ref and alt")
    model_options.add_output_argument(parser, "TABLE")
    parser.add_argument("--window", type=int, default=8192, metavar="N", help="bases around a variant (%(default)s)")
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    job = VariantsJob(arguments.genome, arguments.calls, arguments.output, window=arguments.window)
    return model_options.run(job, arguments)
