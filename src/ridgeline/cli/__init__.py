"""The `ridgeline` command."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ridgeline import __version__
from ridgeline.bench import results, run
from ridgeline.cli import bench as bench_command
from ridgeline.io import signals
from ridgeline.quantization import conversion as quantize_command
from ridgeline.runtime import device as devices
from ridgeline.runtime import nvrtc


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ridgeline", description="GPU kernels for long-context and 4-bit models.")
    parser.add_argument("--version", action="version", version=f"ridgeline {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the device, the versions and the path that each family takes")
    bench = commands.add_parser("bench", help="check and time the operations; exits with 1 if one is wrong or fails")
    bench.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(run.FAMILIES)}; by default all")
    bench.add_argument("--quick", action="store_true", help="run only the main cases, on the smaller shapes")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    bench.add_argument("--resume", action="store_true", help="run only the cases that the last run into FILE left")
    show = commands.add_parser("show", help="print the tables of a file that bench --json wrote")
    show.add_argument("file", type=Path, metavar="FILE")
    show.add_argument("--markdown", action="store_true", help="print them as the manual's page of figures")
    for command in (bench, show):
        command.add_argument("--plot", type=Path, metavar="IMAGE", help="also draw a chart, as PNG, SVG or PDF")
    quantize = commands.add_parser("quantize", help="write a language model as an NVFP4 checkpoint")
    quantize.add_argument("model", metavar="MODEL", help="a transformers checkpoint's folder, or its name on the Hub")
    quantize.add_argument("out", type=Path, metavar="OUT", help="the folder to write")
    quantize.add_argument("--eval", type=Path, metavar="TEXTFILE", help="also give perplexity and KL divergence")
    quantize.add_argument("--eval-tokens", type=int, default=16384, metavar="N", help="score at most N (%(default)s)")
    quantize.add_argument("--no-search", dest="search", action="store_false", help="take the nearest block scales")
    quantize.add_argument(
        "--no-shared-scales", dest="share_scales", action="store_false", help="a global scale a layer; not for vLLM"
    )
    quantize.add_argument("--rotation", type=int, metavar="N", help="rotate inputs and weights in Hadamard blocks of N")
    quantize.add_argument("--skip", action="append", default=[], metavar="NAME", help="leave these layers dense too")
    quantize.add_argument("--device", help="where to compute; by default the best one")
    return parser


def _info() -> int:
    device = devices.best_device()
    reason = devices.why_no_kernels(device)
    lines = {"device": results.device_name(device)}
    if devices.is_nvidia(device):
        card = devices.card(device)
        lines["device"] += f", sm_{card.architecture}, {card.multiprocessors} multiprocessors"
    lines |= {name: version or "not installed" for name, version in results.versions().items()}
    if torch.version.hip is not None:
        lines = {name: value for name, value in lines.items() if name not in ("cuda", "cuda-bindings")}
        lines["rocm"] = torch.version.hip
    if reason is None:
        lines |= {"nvrtc": ".".join(map(str, nvrtc.version())), "kernel cache": str(nvrtc.cache_folder())}
    for family in [name for name in run.FAMILIES if name != "neighbours"]:
        lines[family] = f"portable path ({reason})" if reason else "CUDA kernels"
    width = max(map(len, lines))
    for name, value in lines.items():
        print(f"{name:<{width}}  {value}")
    return 0


@contextmanager
def _progress() -> Iterator[run.Progress]:
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("")

        def progress(name: str, done: int, total: int) -> None:
            bar.update(task, description=name, completed=done, total=total)
            if not console.is_terminal:
                print(f"[{done}/{total}] {name}", file=sys.stderr)

        yield progress


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "info":
        return _info()
    if arguments.command == "quantize":
        quantize_command.run(arguments, _progress)
        return 0
    if arguments.command == "show":
        return bench_command.show(arguments)
    return bench_command.bench(arguments, _progress)


def _cause(error: Exception, command: str) -> str | None:
    """Return one line for a failure that a user can mend. Any other is a fault, and keeps its traceback."""
    if devices.is_out_of_memory(error):
        remedy = "free some of the GPU's or the host's" + (", or try --device cpu" if command == "quantize" else "")
        return f"out of memory; {remedy}"
    return " ".join(str(error).split()) if isinstance(error, (ImportError, OSError, ValueError)) else None


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        with signals.unwinding():
            return _run(arguments)
    except KeyboardInterrupt:
        print(f"ridgeline {arguments.command}: interrupted; no file is half written, so run it again", file=sys.stderr)
        return signals.exit_status(signal.SIGINT)
    except Exception as error:
        if (cause := _cause(error, arguments.command)) is None:
            raise
        parser.exit(2, f"ridgeline {arguments.command}: error: {cause}\n")
