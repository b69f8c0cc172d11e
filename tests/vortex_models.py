"""Evo 2 in vortex, from a checkpoint or with seeded random weights."""

import math

import torch

from ridgeline.bench.evo2_baselines import build
from ridgeline.models.evo2 import config


def settings(size):
    return config.vortex_keys(config.read(size))


def load(checkpoint, keys):
    model = build(keys)
    from vortex.model.utils import load_checkpoint

    load_checkpoint(model, str(checkpoint))
    return model


def random(keys, seed=0):
    """Return a model whose activations stay near 1 at any length; vortex's own random poles overflow."""
    torch.manual_seed(seed)
    model = build(keys)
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
