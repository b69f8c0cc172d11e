"""Decide whether a kernel may use Blackwell's FP4 conversions.

That code has only been emulated. So on its first use it runs beside the general kernel, and must give the same bits.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ridgeline.runtime import device as devices

# Runs a kernel on fixed inputs of an element type, with or without the conversions, and returns its results.
Trial = Callable[[str, torch.device, bool], list[Tensor]]

_verdicts: dict[tuple[Trial, str, torch.device], bool] = {}


def macros(in_hardware: bool) -> dict[str, int]:
    return {"FP4_HARDWARE": 1, "ARCHITECTURE_SPECIFIC": 1} if in_hardware else {}


def _why_not(trial: Trial, element: str, device: torch.device) -> str | None:
    general = trial(element, device, False)
    try:
        own = trial(element, device, True)
    except RuntimeError as error:  # such as an NVRTC that is too old for this GPU's own instructions
        if devices.is_out_of_memory(error):
            raise
        return f"they do not run here: {error}"
    return None if all(map(torch.equal, own, general)) else "they gave a different result when checked"


def is_trusted(name: str, trial: Trial, element: str, device: torch.device) -> bool:
    if devices.gpu(device).architecture < devices.BLACKWELL:
        return False
    if (key := (trial, element, device)) not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # the comparison synchronises
        reason = _why_not(*key)
        _verdicts[key] = reason is None
        if reason:
            message = f"{name} does without this GPU's FP4 conversions, since {reason}"
            warnings.warn(f"{message}. Its results are right; please report `ridgeline selftest`.", stacklevel=2)
    return _verdicts[key]
