"""Run the CUDA sources on a CPU, by compiling them as C++ against the headers in this folder."""

import atexit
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

from ridgeline.runtime import nvrtc
from ridgeline.runtime.device import Gpu

COMPILER = shutil.which("g++") if sys.platform == "linux" else None
HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "emulator"
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-fno-exceptions"]
RUNTIME_FLAGS = ["-O3", "-fno-semantic-interposition"]
KERNEL_FLAGS = [
    "-Og",
    *("-fno-gnu-unique", "-fvisibility-inlines-hidden", "-fno-asynchronous-unwind-tables"),
    "-nostdlib",  # the runtime has loaded all that a kernel needs
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
]
# A small Hopper, so that small inputs fill it.
GPU = Gpu(architecture=90, sm_count=2, shared_bytes=227 * 1024)


def _library(source, defines, flags):
    """Build a source once for all processes. Variants that differ only in macros which it never uses are one."""
    # A fortified longjmp refuses to switch stacks.
    preprocess = [COMPILER, "-std=c++17", "-E", "-P", "-U_FORTIFY_SOURCE", *defines, "-x", "c++", source]
    text = subprocess.run(preprocess, stdout=subprocess.PIPE, check=True).stdout
    library = BUILD / f"{source.stem}-{hashlib.sha256(text + repr((FLAGS, flags)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        subprocess.run(
            [COMPILER, *FLAGS, *flags, *defines, "-U_FORTIFY_SOURCE", "-x", "c++", source, "-o", draft], check=True
        )
        draft.replace(library)
    return str(library)


@cache
def _load_runtime():
    ctypes.CDLL(_library(HERE / "runtime.cpp", [], RUNTIME_FLAGS), ctypes.RTLD_GLOBAL)


@cache
def _sources(folder):
    """Return a copy of a folder's sources, with all headers beside them and the emulated ones in place of the PTX."""
    copy = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, copy)
    for path in (*folder.glob("*.cu*"), *nvrtc.INCLUDE.glob("*.cuh"), *HERE.glob("*.cuh"), HERE / "runtime.h"):
        shutil.copyfile(path, copy / path.name)
    return copy


def build(source, flags):
    """Return a source's function `emulate`, which returns a fault or None."""
    _load_runtime()
    emulate = ctypes.CDLL(_library(source, flags, KERNEL_FLAGS)).emulate
    emulate.restype = ctypes.c_char_p
    return emulate


@cache
def _build(variant):
    emulate = build(_sources(variant.source.parent) / variant.source.name, variant.flags())
    emulate.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_longlong]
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
