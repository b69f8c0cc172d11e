"""The results file. docs/reference/formats.md describes its format."""

from __future__ import annotations

import datetime
import json
import platform
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ridgeline import __version__
from ridgeline.io import outputs

FORMAT = 1
_PACKAGES = (
    "cuda-bindings",
    "triton",
    "vtx",
    "mamba-ssm",
    "causal-conv1d",
    "humming-kernels",
    "fast-hadamard-transform",
    "liger-kernel",
    "transformers",
)
_BYTES_A_MICROSECOND_IN_GB_S = 1e-3


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    return f"{device.type.upper()} ({platform.machine()}{threads})"


def versions() -> dict[str, str | None]:
    def installed(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    own = {"ridgeline": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return own | {"cuda": torch.version.cuda} | {package: installed(package) for package in _PACKAGES}


def summarise(error: Exception) -> str:
    return "out of memory" if isinstance(error, torch.OutOfMemoryError) else f"{type(error).__name__}: {error}"


def empty(device: torch.device, quick: bool, bandwidth: float, plain_host_us: float | None) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "date": datetime.date.today().isoformat(),
        "device": device_name(device),
        "versions": versions(),
        "quick": quick,
        "bandwidth_gb_s": bandwidth * _BYTES_A_MICROSECOND_IN_GB_S,
        "plain_host_us": plain_host_us,
        "unreached": 0,
        "resumed": 0,
        "cases": [],
    }


def bandwidth(results: dict[str, Any]) -> float:
    """Return it in bytes a microsecond."""
    return results["bandwidth_gb_s"] / _BYTES_A_MICROSECOND_IN_GB_S


def is_job(row: dict[str, Any]) -> bool:
    return "model" in row


def rows(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the operations' cases and the whole jobs."""
    return [*results["cases"], *results.get("jobs", ())]


def by_kind(mixed: Collection[dict[str, Any]]) -> dict[str, Any]:
    return {"cases": [row for row in mixed if not is_job(row)], "jobs": [row for row in mixed if is_job(row)]}


def identity(case: dict[str, Any]) -> tuple[Any, ...]:
    """Return what tells a case or a job from all others."""
    if is_job(case):
        return case["family"], case["name"], case["model"]
    return case["family"], case["name"], case["dtype"], frozenset(case["shape"].items())


def faults(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the cases that raised an error or gave a wrong result."""
    return [case for case in rows(results) if case.get("failed") or ("error" in case and not case["error"]["passes"])]


def save(results: dict[str, Any], path: Path) -> None:
    """Replace `path` only once the new file is whole."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    with outputs.replacing(path) as draft:
        draft.write_text(json.dumps(rounded, indent=1) + "\n")


def load(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(results, dict) or not {"format", "cases"} <= results.keys():
        raise ValueError(f"{path} is not a results file of ridgeline bench")
    if results["format"] != FORMAT:
        raise ValueError(f"{path} has format {results['format']}, and this Ridgeline reads format {FORMAT}; upgrade it")
    return results
