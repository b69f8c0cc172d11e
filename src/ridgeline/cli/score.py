"""`ridgeline score`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ridgeline.cli import model_options
from ridgeline.models.evo2.jobs.score import ScoreJob

HELP = "give each record of a FASTA file its log-likelihood under Evo 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sequences", type=Path, metavar="FASTA", help="plain or gzipped")
    model_options.add_output_argument(parser, "TABLE")
    parser.add_argument("--track", type=Path, metavar="BEDGRAPH", help="also write each base's log-likelihood")
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="also draw it, as PNG, SVG or PDF")
    parser.add_argument("--both-strands", action="store_true", help="average with the reverse complement")
    parser.add_argument("--overlap", type=int, metavar="N", help="go beyond the context in windows that overlap by N")
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in ("track", "plot", "both_strands", "overlap")}
    return model_options.run(ScoreJob(arguments.sequences, arguments.output, **options), arguments)
