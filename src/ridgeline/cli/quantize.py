"""`ridgeline quantize`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ridgeline.cli.progress import progress_bar
from ridgeline.quantization.conversion import Conversion, Outcome, Text
from ridgeline.quantization.extras import require_transformers
from ridgeline.quantization.quantizing import METHODS

HELP = "write a language model as an NVFP4 checkpoint"
_MIB = 2**20
_NAMES_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a transformers checkpoint's folder, or its name on the Hub")
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to write")
    parser.add_argument("--eval", type=Path, metavar="TEXTFILE", help="also give perplexity and KL divergence")
    parser.add_argument("--eval-tokens", type=int, default=16384, metavar="N", help="score at most N (%(default)s)")
    parser.add_argument(
        "--calibration", type=Path, metavar="TEXTFILE", help="typical text; the rounding then loses less"
    )
    parser.add_argument(
        "--calibration-tokens", type=int, default=65536, metavar="N", help="use at most N (%(default)s)"
    )
    parser.add_argument("--method", choices=METHODS, help="of calibration; by default gptq")
    parser.add_argument("--no-search", dest="search", action="store_false", help="take the nearest block scales")
    parser.add_argument(
        "--no-shared-scales", dest="share_scales", action="store_false", help="a global scale a layer; not for vLLM"
    )
    parser.add_argument(
        "--rotation", type=int, metavar="N", help="rotate in Hadamard blocks of N; worse in every trial"
    )
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help="leave these layers dense too")
    parser.add_argument("--towers", action="store_true", help="also quantise the parts for images and sound")
    parser.add_argument("--device", help="where to compute; by default the best one")


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _print(outcome: Outcome, out: Path) -> None:
    print(outcome.report)
    if unused := outcome.unused_tensors:
        names = ", ".join(unused[:_NAMES_SHOWN]) + (", ..." if len(unused) > _NAMES_SHOWN else "")
        print(f"Copied as they are, since {outcome.model_class} does not use them: {names}")
    if outcome.files_left:
        print(f"Not copied: {', '.join(outcome.files_left)}")
    before, after = outcome.bytes_before / _MIB, outcome.bytes_after / _MIB
    print(f"Weights: {before:,.1f} MiB -> {after:,.1f} MiB ({before / after:.2f}x smaller), in {out}")
    for problem in outcome.problems:
        _warn(problem)


def run(arguments: argparse.Namespace) -> int:
    logging = require_transformers().utils.logging
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # its report of odd tensors would bury the one line that names the cause
    names = ("search", "skip", "rotation", "share_scales", "towers", "method")
    texts = Text(arguments.eval, arguments.eval_tokens), Text(arguments.calibration, arguments.calibration_tokens)
    options = {name: getattr(arguments, name) for name in names}
    conversion = Conversion(arguments.model, arguments.out, arguments.device, *texts, **options)
    with progress_bar() as progress:
        outcome = conversion.quantize(progress)
    _print(outcome, arguments.out)
    if arguments.eval is not None:
        with progress_bar() as progress:
            scores = conversion.evaluate(progress, _warn)
        before, after = scores.perplexity_before, scores.perplexity_after
        print(f"Perplexity on {scores.tokens:,} tokens: {before:.3f} -> {after:.3f}")
        print(f"KL divergence from the original: {scores.kl_divergence:.4f} nats a token")
    return 0
