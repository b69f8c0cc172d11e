"""`ridgeline info`."""

from __future__ import annotations

import argparse

import torch

from ridgeline.bench import results
from ridgeline.bench.run import FAMILIES
from ridgeline.runtime import device as devices
from ridgeline.runtime import nvrtc

HELP = "show the device, the versions and the path that each family takes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def facts(device: torch.device) -> dict[str, str]:
    lines = {"device": results.device_name(device)}
    if devices.is_nvidia(device):
        gpu = devices.gpu(device)
        lines["device"] += f", sm_{gpu.architecture}, {gpu.sm_count} SMs"
    lines |= {name: version or "not installed" for name, version in results.versions().items()}
    if torch.version.hip is not None:
        lines = {name: value for name, value in lines.items() if name not in ("cuda", "cuda-bindings")}
        lines["rocm"] = torch.version.hip
    if devices.why_no_kernels(device) is None:
        lines |= {"nvrtc": ".".join(map(str, nvrtc.version())), "kernel cache": str(nvrtc.cache_folder())}
    return lines


def print_lines(lines: dict[str, str]) -> None:
    width = max(map(len, lines))
    for name, value in lines.items():
        print(f"{name:<{width}}  {value}")


def run(arguments: argparse.Namespace) -> int:
    device = devices.best_device()
    reason = devices.why_no_kernels(device)
    paths = dict.fromkeys(FAMILIES, f"PyTorch fallback ({reason})" if reason else "CUDA kernels")
    del paths["neighbours"]
    print_lines(facts(device) | paths | ({"hadamard": "Metal kernel"} if device.type == "mps" else {}))
    return 0
