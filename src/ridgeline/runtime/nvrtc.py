"""Compile the package's CUDA sources with NVRTC, through a cache on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ridgeline.runtime import switches

INCLUDE = Path(__file__).parent / "include"
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Variant:
    """A source file with values for its compile-time parameters.

    With ARCHITECTURE_SPECIFIC among them, it may use instructions that later architectures lack.
    """

    source: Path
    parameters: tuple[tuple[str, int | str], ...]
    name: str = "kernel"  # of its function

    def flags(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in (*self.parameters, ("KERNEL_NAME", self.name))]

    def headers(self) -> list[Path]:
        """Return every header that the source may include."""
        return sorted([*self.source.parent.glob("*.cuh"), *INCLUDE.glob("*.cuh")])


def _bindings() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _checked(status: Any, *results: Any) -> Any:
    if status:
        raise RuntimeError(f"NVRTC failed with {status!r}")
    return results[0] if len(results) == 1 else results


@cache
def version() -> tuple[int, int]:
    return _checked(*_bindings().nvrtcVersion())


def _target(architecture: int) -> int | None:
    """Return what to compile for. A binary for a family's base, such as sm_100, runs on its later members too."""
    supported = _checked(*_bindings().nvrtcGetSupportedArchs())
    return next((each for each in (architecture, architecture // 10 * 10) if each in supported), None)


def why_unavailable(architecture: int) -> str | None:
    """Return why no code can be compiled for this architecture, or None if it can."""
    try:
        major, minor = version()
        target = _target(architecture)
    except (ImportError, OSError, RuntimeError) as error:
        cuda = (torch.version.cuda or "13").split(".")[0]
        return f"NVRTC did not load ({error}); run: pip install 'cuda-bindings=={cuda}.*'"
    if torch.version.cuda and major > int(torch.version.cuda.split(".")[0]):
        cuda = torch.version.cuda.split(".")[0]
        return f"NVRTC {major}.{minor} is newer than PyTorch's CUDA; run: pip install 'cuda-bindings=={cuda}.*'"
    if target is None:
        remedy = "install a PyTorch that is built for a newer CUDA, which brings a newer NVRTC"
        return f"NVRTC {major}.{minor} cannot compile for sm_{architecture}; {remedy}"
    return None


def compile_cubin(variant: Variant, architecture: int, *extra_flags: str) -> tuple[bytes, str]:
    """Return the binary and the compiler's log, without the cache."""
    nvrtc = _bindings()
    # Line information has to name files that a profiler can open, so NVRTC then reads the headers itself.
    has_lines = switches.is_on("RIDGELINE_LINEINFO")
    headers = [] if has_lines else variant.headers()
    program = _checked(
        *nvrtc.nvrtcCreateProgram(
            variant.source.read_bytes(),
            os.fsencode(variant.source if has_lines else variant.source.name),
            len(headers),
            [header.read_bytes() for header in headers],
            [header.name.encode() for header in headers],
        )
    )
    try:
        flags = [flag.encode() for flag in (*_flags(variant, architecture), *extra_flags)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        raw_log = bytearray(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(*nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"{variant.source.name} did not compile with {b' '.join(flags).decode()}:\n{log}")
        binary = bytearray(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _flags(variant: Variant, architecture: int) -> list[str]:
    suffix = "a" if ("ARCHITECTURE_SPECIFIC", 1) in variant.parameters else ""
    target = architecture if suffix else _target(architecture) or architecture
    lines = ["-lineinfo", f"-I{variant.source.parent}", f"-I{INCLUDE}"] if switches.is_on("RIDGELINE_LINEINFO") else []
    return ["-std=c++17", "-default-device", f"-arch=sm_{target}{suffix}", *lines, *variant.flags()]


def cache_folder() -> Path:
    if chosen := os.environ.get("RIDGELINE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ridgeline"


def cubin(variant: Variant, architecture: int) -> bytes:
    """Return the binary from the cache, compiling it if it is missing or damaged."""
    key = hashlib.sha256(repr((version(), _flags(variant, architecture))).encode())
    for path in (variant.source, *variant.headers()):
        key.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    entry = cache_folder() / f"{variant.source.stem}-{key.hexdigest()}.bin"

    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]

    binary, _ = compile_cubin(variant, architecture)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            draft = Path(scratch) / entry.name
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(entry)  # atomic, so other processes never see half an entry
    return binary
