"""Run the CUDA sources on a CPU, by compiling them as C++ against the headers in this folder."""

import ctypes
import hashlib
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from ridgeline.runtime.device import Card

COMPILER = shutil.which("g++") if sys.platform == "linux" else None
TWINS = sorted(Path(__file__).parent.glob("*.cuh"))
BUILD = Path(__file__).parents[2] / "build" / "emulator"
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-gnu-unique"),
    "-U_FORTIFY_SOURCE",  # its longjmp refuses to switch stacks
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
]
# A small Hopper, so that small inputs fill it.
CARD = Card(architecture=90, multiprocessors=2, shared_bytes=227 * 1024)


@cache
def _build(variant):
    sources = {path.name: path.read_bytes() for path in (variant.source, *variant.headers(), *TWINS)}
    key = hashlib.sha256(repr((sources, variant.flags(), FLAGS)).encode()).hexdigest()
    library = BUILD / f"{variant.source.stem}-{key[:24]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            for name, text in sources.items():
                Path(folder, name).write_bytes(text)
            command = [COMPILER, *FLAGS, *variant.flags(), "-x", "c++", variant.source.name, "-o", "kernel.so"]
            subprocess.run(command, cwd=folder, check=True)
            os.replace(Path(folder, "kernel.so"), library)
    emulate = ctypes.CDLL(str(library)).emulate
    emulate.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t]
    emulate.restype = ctypes.c_char_p
    return emulate


def load(variant, threads, shared_bytes, device):
    """Stand in for `ridgeline.runtime.driver.load`."""

    def launch(blocks, parameters):
        if fault := _build(variant)(blocks, parameters, len(parameters)):
            raise RuntimeError(f"{variant.source.name}: {fault.decode()}")

    return launch


def tensor_map(device, lines, values, pitch, box_lines, address):
    """Stand in for `ridgeline.runtime.driver.tensor_map`."""
    return struct.pack("5q88x", address, lines, values, pitch, box_lines)
