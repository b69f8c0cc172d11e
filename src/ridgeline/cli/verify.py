"""`ridgeline verify`."""

from __future__ import annotations

import argparse

from ridgeline.cli import model_options
from ridgeline.models.evo2 import verification

HELP = "run Arc's loss test on Evo 2; exits with 1 unless it passes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    outcome = verification.verify(model_options.choice(arguments))
    width = max(map(len, outcome.losses))
    for name, loss in outcome.losses.items():
        print(f"{name:<{width}}  {loss:.4f}")
    found = f"the loss of {outcome.name} is {outcome.loss:.4f}"
    if outcome.expected is None:
        print(f"NOT VERIFIED: {found}, and Arc has published one only for {', '.join(verification.ARC_LOSSES)}")
    else:
        word = "PASS" if outcome.passes else "FAIL"
        print(f"{word}: {found}, and Arc's {outcome.expected:.4f} +/- {verification.TOLERANCE}")
    return int(not outcome.passes)
