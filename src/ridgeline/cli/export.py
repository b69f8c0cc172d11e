"""`ridgeline export`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from ridgeline.cli import model_options
from ridgeline.cli.progress import progress_bar
from ridgeline.io import outputs
from ridgeline.models.evo2 import calibration
from ridgeline.quantization.quantizing import METHODS, checked_method

HELP = "write an Evo 2 as one of Arc's .pt files, or as a folder with smaller weights or merged adapters"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PATH", help="a .pt file, or a folder")
    parser.add_argument("--calibration", type=Path, metavar="FASTA", help="typical DNA, for --weights nvfp4")
    parser.add_argument(
        "--calibration-bases", type=int, default=131072, metavar="N", help="use at most N (%(default)s)"
    )
    parser.add_argument("--method", choices=METHODS, help="of calibration; by default gptq")
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    choice, output = model_options.choice(arguments), arguments.output
    method = checked_method(arguments.method, arguments.calibration is not None, search=True)
    if method is not None and (choice.weights != "nvfp4" or output.suffix == ".pt"):
        raise ValueError("--calibration needs --weights nvfp4, and a folder to write")
    if output.suffix == ".pt":
        outputs.check([output, output.with_suffix(".yml")], choice.files())
        replace(choice, base=choice.base if choice.has_adapters else None).load().export(output, base=choice.origin())
    elif any(outputs.is_same_file(output, path.parent) for path in choice.files() if path.suffix == ".safetensors"):
        raise ValueError(f"cannot write {output}: that would replace the model that it is made from")
    elif method is None:
        choice.load().save_pretrained(output)
    else:
        model = replace(choice, weights=None).load()
        with progress_bar() as progress:
            calibration.quantize(model, arguments.calibration, arguments.calibration_bases, method, progress)
        model.save_pretrained(output)
    print(f"wrote {output}")
    return 0
