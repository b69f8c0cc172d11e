"""`ridgeline verify`."""

from __future__ import annotations

import argparse

from ridgeline.models.evo2 import verification

HELP = "run Arc's loss test on a released Evo 2; exits with 1 if it fails"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="evo2_7b", help="a released name, or a file or folder of that name (%(default)s)"
    )
    parser.add_argument("--config", metavar="YAML", help="evo2's configuration; by default that of the name")
    parser.add_argument("--device", help="where to compute; by default the GPU, if there is one")


def run(arguments: argparse.Namespace) -> int:
    outcome = verification.verify(arguments.model, arguments.config, arguments.device)
    width = max(map(len, outcome.losses))
    for name, loss in outcome.losses.items():
        print(f"{name:<{width}}  {loss:.4f}")
    word, expected = "PASS" if outcome.passes else "FAIL", f"{outcome.expected:.4f} +/- {verification.TOLERANCE}"
    print(f"{word}: the loss of {outcome.name} is {outcome.loss:.4f}, and Arc's {expected}")
    return int(not outcome.passes)
