"""Run the CUDA sources on a CPU, by compiling them as C++ against the headers in this folder."""

import ctypes
import hashlib
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from ridgeline.runtime.device import Gpu

COMPILER = shutil.which("g++") if sys.platform == "linux" else None
EMULATED_HEADERS = sorted(Path(__file__).parent.glob("*.cuh"))
BUILD = Path(__file__).parents[2] / "build" / "emulator"
FLAGS = [
    *("-std=c++17", "-Og", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-gnu-unique"),
    "-U_FORTIFY_SOURCE",  # its longjmp refuses to switch stacks
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
]
# A small Hopper, so that small inputs fill it.
GPU = Gpu(architecture=90, sm_count=2, shared_bytes=227 * 1024)


@cache
def _standard_headers():
    """Return a precompiled header of the standard includes, since parsing them takes much of each build."""
    text = "".join(re.findall(r"#include <.*\n", "".join(path.read_text() for path in EMULATED_HEADERS)))
    folder = BUILD / f"headers-{hashlib.sha256(repr((text, FLAGS)).encode()).hexdigest()[:24]}"
    if not (folder / "all.h.gch").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            Path(draft, "all.h").write_text(text)
            subprocess.run([COMPILER, *FLAGS, "-c", "-x", "c++-header", "all.h"], cwd=draft, check=True)
            for name in ("all.h", "all.h.gch"):
                os.replace(Path(draft, name), folder / name)
    return folder / "all.h"


@cache
def _build(variant):
    sources = {path.name: path.read_bytes() for path in (variant.source, *variant.headers(), *EMULATED_HEADERS)}
    key = hashlib.sha256(repr((sources, variant.flags(), FLAGS)).encode()).hexdigest()
    library = BUILD / f"{variant.source.stem}-{key[:24]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            for name, text in sources.items():
                Path(folder, name).write_bytes(text)
            flags = [*FLAGS, "-include", _standard_headers(), *variant.flags()]
            command = [COMPILER, *flags, "-x", "c++", variant.source.name, "-o", "kernel.so"]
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


def tensor_map(device, rows, columns, pitch, box_rows, address):
    """Stand in for `ridgeline.runtime.driver.tensor_map`."""
    return struct.pack("5q88x", address, rows, columns, pitch, box_rows)
