"""Load the optional packages that Ridgeline is timed against, and run them."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import sys
import types
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@cache
def vortex() -> Any:
    """Return `vortex.model.model`, or None if it cannot be imported."""
    if importlib.util.find_spec("vortex") is None:
        return None
    if "flash_attn_2_cuda" not in sys.modules and importlib.util.find_spec("flash_attn_2_cuda") is None:
        sys.modules["flash_attn_2_cuda"] = types.ModuleType("flash_attn_2_cuda")  # only its attention calls it
    # Left alone, the import configures the root logger and writes a log file into the working directory.
    with mock.patch("logging.basicConfig"), mock.patch("logging.FileHandler", lambda _: logging.NullHandler()):
        try:
            return importlib.import_module("vortex.model.model")
        except (ImportError, RuntimeError):  # with an old Triton, the import needs a GPU
            return None


@cache
def optional(name: str) -> Any:
    """Return a module, or None if it cannot be imported."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def both_passes(function: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Any) -> Sequence[Tensor]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, dy)
