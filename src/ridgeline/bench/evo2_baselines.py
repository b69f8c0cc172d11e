"""vortex's model on the same weights as Ridgeline's, scoring as the evo2 package does."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ridgeline.bench import baselines
from ridgeline.models import Evo2
from ridgeline.models.evo2 import config as configs
from ridgeline.models.evo2 import weights


class _NoDevice(contextlib.nullcontext):  # a class, since PyTorch tests for instances of it
    pass


@contextlib.contextmanager
def vortex_on(device: torch.device) -> Iterator[None]:
    """Build and run vortex's models inside this. On a CPU it stands in for vortex's two uses of CUDA."""
    baselines.vortex()
    if device.type == "cuda":
        yield
        return
    rotary = importlib.import_module("vortex.model.rotary")

    def rotate(x: torch.Tensor, cos: Any, sin: Any, seqlen_offsets: int = 0, **options: Any) -> torch.Tensor:
        steps = slice(seqlen_offsets, seqlen_offsets + x.shape[1])
        sign = -1 if options.get("conjugate") else 1
        rotated = rotary.apply_rotary_emb_torch(x, cos[steps], sign * sin[steps], options["interleaved"])
        return x.copy_(rotated) if options.get("inplace") else rotated

    with (
        mock.patch.multiple(torch.cuda, device=_NoDevice, is_available=lambda: False),
        mock.patch.object(rotary, "apply_rotary", rotate),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*CUDA is not available", module="vortex|torch")
        yield


def build(keys: dict[str, Any]) -> Any:
    """Return vortex's model, frozen. On a GPU it has its Triton kernels, and flash-attn if that is installed."""
    vortex, on_gpu = baselines.vortex(), torch.cuda.is_available()
    has_flash = hasattr(baselines.optional("flash_attn_2_cuda"), "fwd")  # it may be an empty stand-in
    fastest = {f"use_{kind}_kernel": on_gpu for kind in ("hcs", "hcm", "hcl")} | {
        "use_flash_attn": on_gpu and has_flash
    }
    settings = importlib.import_module("vortex.model.utils").dotdict(fastest | keys)
    # Left alone, it draws a progress bar and spreads its layers over all GPUs.
    with mock.patch.object(vortex, "tqdm", iter), mock.patch.object(torch.cuda, "device_count", lambda: int(on_gpu)):
        return vortex.StripedHyena(settings).eval().requires_grad_(False)


def twin(model: Evo2) -> Any:
    """Return vortex's model with the tensors of this one, so that it takes no memory of its own."""
    theirs, state = build(configs.vortex_keys(model.config)), weights.in_vortex_layout(model.state_dict(), model.config)
    for name, tensor in theirs.state_dict(keep_vars=True).items():
        if not name.endswith("_extra_state"):
            tensor.data = state[name.replace("unembed", "embedding_layer")]
    return theirs
