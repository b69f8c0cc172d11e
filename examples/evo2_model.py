"""Build an Evo 2 model with vortex, from a checkpoint or with seeded random weights."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import math
import os
import sys
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

DEFAULT_CHECKPOINT = "evo2_7b.pt"
SIZES: dict[str, dict[str, int]] = {
    "tiny": {"hidden": 64, "layers": 7, "heads": 2, "groups": 4, "mlp": 176},
    "1b": {"hidden": 1920, "layers": 25, "heads": 15, "groups": 128, "mlp": 5120},
    "7b": {"hidden": 4096, "layers": 32, "heads": 32, "groups": 256, "mlp": 11264},
}
LAYER_CYCLE = ("hcs", "hcm", "hcl", "attn", "hcs", "hcm", "hcl")
HAS_FLASH_ATTENTION = "flash_attn_2_cuda" not in sys.modules and bool(importlib.util.find_spec("flash_attn_2_cuda"))


def import_vortex() -> Any:
    """Import vortex without flash-attn, and without its log file and its chatter."""
    if not HAS_FLASH_ATTENTION:
        sys.modules.setdefault("flash_attn_2_cuda", types.ModuleType("flash_attn_2_cuda"))
    with mock.patch.multiple(logging, basicConfig=mock.Mock(), FileHandler=lambda _: logging.NullHandler()):
        return importlib.import_module("vortex.model.model")


@contextlib.contextmanager
def vortex_on(device: torch.device) -> Iterator[None]:
    """Build and run vortex models inside this. On a CPU it stands in for vortex's two uses of CUDA."""
    import_vortex()
    if device.type == "cuda":
        yield
        return
    from vortex.model import rotary

    def rotate(x: torch.Tensor, cos: Any, sin: Any, seqlen_offsets: int = 0, **options: Any) -> torch.Tensor:
        steps = slice(seqlen_offsets, seqlen_offsets + x.shape[1])
        sign = -1 if options.get("conjugate") else 1
        rotated = rotary.apply_rotary_emb_torch(x, cos[steps], sign * sin[steps], options["interleaved"])
        return x.copy_(rotated) if options.get("inplace") else rotated

    warnings.filterwarnings("ignore", ".*CUDA is not available", module="vortex|torch")

    class NoDevice(contextlib.nullcontext):  # a class, since PyTorch tests for instances of it
        pass

    with mock.patch.multiple(torch.cuda, device=NoDevice, is_available=lambda: False):  # noqa: SIM117
        with mock.patch.object(rotary, "apply_rotary", rotate):
            yield


def settings(size: str) -> dict[str, Any]:
    """Return the vortex configuration of one of `SIZES`. That of "7b" fits the evo2_7b checkpoint."""
    hidden, layers, heads, groups, mlp = SIZES[size].values()
    kinds = [LAYER_CYCLE[layer % len(LAYER_CYCLE)] for layer in range(layers)]
    return {
        **{f"{kind}_layer_idxs": [i for i in range(layers) if kinds[i] == kind] for kind in LAYER_CYCLE},
        **dict.fromkeys(("hidden_size", "num_filters"), hidden),
        **dict.fromkeys(("hcs_filter_groups", "hcm_filter_groups"), groups),
        **dict.fromkeys(("interleave", "evo2_style_activations", "tie_embeddings"), True),
        **dict.fromkeys(("column_split_hyena", "short_filter_bias", "qkv_proj_bias", "use_flashfft"), False),
        **dict.fromkeys(("hyena_out_proj_bias", "use_interpolated_rotary_pos_emb", "use_flash_attn"), True),
        "num_layers": layers,
        "num_attention_heads": heads,
        "inner_mlp_size": mlp,
        "vocab_size": 512,
        "short_filter_length": 3,
        "hcs_filter_length": 7,
        "hcm_filter_length": 128,
        "state_size": 16,
        "eps": 1e-6,
        "rotary_emb_base": 10000,
        "rotary_emb_scaling_factor": 128,
        "model_parallel_size": 1,
        "max_seqlen": 2**20,
    }


def find_checkpoint() -> Path | None:
    """Look where the evo2 package keeps its download."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    hub = Path(os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME") or cache / "huggingface") / "hub")
    places = [
        hub.parent / DEFAULT_CHECKPOINT,
        *hub.glob(f"models--arcinstitute--evo2_7b/snapshots/*/{DEFAULT_CHECKPOINT}"),
    ]
    return next((place for place in places if place.is_file()), None)


def _build(config: dict[str, Any]) -> Any:
    vortex = import_vortex()
    from vortex.model.utils import dotdict

    on_gpu = torch.cuda.is_available()
    config = dotdict({f"use_{kind}_kernel": on_gpu for kind in ("hcs", "hcm", "hcl")} | config)
    config.use_flash_attn = bool(config.use_flash_attn) and on_gpu and HAS_FLASH_ATTENTION
    if config.hidden_size == SIZES["7b"]["hidden"] and not vortex.HAS_TE:
        config.use_fp8_input_projections = False  # only the 7B checkpoints tolerate bf16 projections
    with mock.patch.object(vortex, "tqdm", lambda layers: layers):
        return vortex.StripedHyena(config).eval().requires_grad_(False)


def load(checkpoint: Path, config: dict[str, Any]) -> Any:
    model = _build(config)
    from vortex.model.utils import load_checkpoint

    load_checkpoint(model, str(checkpoint))
    return model


def random(config: dict[str, Any], seed: int = 0) -> Any:
    """Return a model whose activations stay near 1 at any length; vortex's own random poles overflow."""
    torch.manual_seed(seed)
    model = _build(config)
    model.to_bfloat16_except_pr_lc(to_float32=True)
    for name, weight in model.named_parameters():
        if name.endswith((".short_filter_weight", ".h")):
            weight.mul_(weight.shape[-1] ** -0.5)
        elif name.endswith(".D"):
            weight.normal_(std=0.5)
        elif name.endswith(".log_poles"):
            weight.uniform_(math.log(1e-6), math.log(30)).exp_().neg_()
            residues = model.get_parameter(name.replace("log_poles", "residues"))
            residues.normal_(std=residues.shape[1] ** -0.5).mul_(-weight[..., 0].expm1())
    model.norm.scale.normal_(std=model.config.hidden_size**-0.5)
    return model
