"""`ridgeline verify`."""

from __future__ import annotations

import argparse

from ridgeline.cli import model_options
from ridgeline.models.evo2 import verification

HELP = "run Arc's loss and generation tests on Evo 2; exits with 1 unless they pass"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--loss-only", action="store_true", help="skip the generation test, which is slow on a CPU")
    model_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    outcome = verification.verify(model_options.choice(arguments), generates=not arguments.loss_only)
    width = max(map(len, outcome.losses))
    for name, loss in outcome.losses.items():
        print(f"{name:<{width}}  {loss:.4f}")
    found = f"the loss of {outcome.name} is {outcome.loss:.4f}"
    if outcome.expected is None:
        print(f"NOT VERIFIED: {found}, and Arc has published one only for {', '.join(verification.ARC_LOSSES)}")
    else:
        word = "PASS" if outcome.loss_passes else "FAIL"
        print(f"{word}: {found}, and Arc's {outcome.expected:.4f} +/- {verification.TOLERANCE}")
    if outcome.match is not None:
        word, expected = "FAIL" if outcome.match_fails else "PASS", verification.ARC_MATCHES[outcome.name]
        found = f"{outcome.match:.2f}% of generated bases match"
        print(f"{word}: {found}, and Arc's {expected} +/- {verification.MATCH_TOLERANCE}")
    return int(not outcome.loss_passes or outcome.match_fails)
