"""What the commands that run Evo 2 share."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from ridgeline import __version__
from ridgeline.cli.progress import JobProgress, job_progress
from ridgeline.models.evo2.jobs import runner
from ridgeline.models.evo2.jobs.model_choice import ModelChoice

_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("the model")
    model.add_argument(
        "--model", default="evo2_7b", help="a released name, a .pt file, a folder, toy, or random:tiny (%(default)s)"
    )
    model.add_argument("--config", metavar="YAML", help="evo2's configuration or a released name, for another .pt")
    model.add_argument("--device", help="by default the GPU, if there is one; cuda:0,cuda:1 share the layers")
    model.add_argument("--dtype", choices=_DTYPES, help="by default bfloat16 on a GPU and float32 on a CPU")
    model.add_argument("--fp8", choices=("auto", "all"), default="auto", help="all is faster, and less accurate")
    model.add_argument(
        "--weights", choices=("fp8", "nvfp4"), help="round the weights as they load, to fit a smaller GPU"
    )
    model.add_argument("--base", metavar="MODEL", help="the model that a fine-tuned one came from, if it has moved")
    model.add_argument("--chunk-size", type=int, metavar="N", help="bases in a block at once; by default what fits")


def add_output_argument(parser: argparse.ArgumentParser, kind: str) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=lambda text: None if text == "-" else Path(text),
        metavar=kind,
        help="by default standard output, and the job cannot be resumed",
    )


def choice(arguments: argparse.Namespace) -> ModelChoice:
    dtype = _DTYPES.get(arguments.dtype)
    rest = {name: getattr(arguments, name) for name in ("config", "device", "fp8", "chunk_size", "weights", "base")}
    return ModelChoice(arguments.model, dtype=dtype, **rest)


def run(job: runner.Job, arguments: argparse.Namespace) -> int:
    with job_progress(f"ridgeline {arguments.command}", JobProgress) as listener:
        runner.run(job, choice(arguments), listener, __version__)
    return 0
