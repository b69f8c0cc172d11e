"""The `ridgeline` command. Each subcommand is a module with `HELP`, `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence

from ridgeline import __version__
from ridgeline.cli import (
    bench,
    compare,
    embed,
    export,
    finetune,
    generate,
    info,
    quantize,
    score,
    selftest,
    show,
    variants,
    verify,
)
from ridgeline.io import signals
from ridgeline.runtime import device as devices

_COMMANDS = {
    "score": score,
    "variants": variants,
    "embed": embed,
    "generate": generate,
    "finetune": finetune,
    "export": export,
    "verify": verify,
    "compare": compare,
    "quantize": quantize,
    "info": info,
    "selftest": selftest,
    "bench": bench,
    "show": show,
}
_MEMORY_REMEDIES = {
    **dict.fromkeys(("quantize", "export"), ", or try --device cpu"),
    **dict.fromkeys(
        ("score", "variants", "embed", "generate", "verify"), ", or try a smaller --chunk-size, or --weights nvfp4"
    ),
    "finetune": ", or try --checkpointing, a smaller --chunk-size or --length, or --weights nvfp4",
    "compare": ", or try --dense-device cpu",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ridgeline", description="GPU kernels for long-context and 4-bit models.")
    parser.add_argument("--version", action="version", version=f"ridgeline {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.HELP))
    return parser


def _cause(error: Exception, command: str) -> str | None:
    """Return one line for a failure that a user can mend. Any other is a fault, and keeps its traceback."""
    if devices.is_out_of_memory(error):
        return f"out of memory; free some of the GPU's or the host's{_MEMORY_REMEDIES.get(command, '')}"
    return (
        " ".join(str(error).split())
        if isinstance(error, (FloatingPointError, ImportError, OSError, ValueError))
        else None
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        with signals.unwinding():
            return _COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        print(f"ridgeline {arguments.command}: interrupted; no file is half written, so run it again", file=sys.stderr)
        return signals.exit_status(signal.SIGINT)
    except Exception as error:
        if (cause := _cause(error, arguments.command)) is None:
            raise
        parser.exit(2, f"ridgeline {arguments.command}: error: {cause}\n")
