"""`ridgeline export`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from ridgeline.cli import model_options
from ridgeline.io import outputs

HELP = "write an Evo 2 as one of Arc's .pt files, or as a folder with smaller weights or merged adapters"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PATH", help="a .pt file, or a folder")
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    choice, output = model_options.choice(arguments), arguments.output
    if output.suffix == ".pt":
        outputs.check([output, output.with_suffix(".yml")], choice.files())
        replace(choice, base=choice.base if choice.has_adapters else None).load().export(output, base=choice.origin())
    elif any(outputs.is_same_file(output, path.parent) for path in choice.files() if path.suffix == ".safetensors"):
        raise ValueError(f"cannot write {output}: that would replace the model that it is made from")
    else:
        choice.load().save_pretrained(output)
    print(f"wrote {output}")
    return 0
