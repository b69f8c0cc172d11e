"""A small DNA language model of Ridgeline's modules, and its twin made of the reference operations."""

from __future__ import annotations

import copy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.nn import GatedMLP, HyenaMixer, MambaMixer
from ridgeline.ops.hyena import reference as hyena_reference
from ridgeline.ops.mamba import reference as mamba_reference

BASES = "ACGT"
UNKNOWN, START = len(BASES), len(BASES) + 1  # tokens that are read, but never predicted
CHANNELS_IN_A_GROUP = 16


class Hyena(nn.Module):
    def __init__(self, width: int, **filters: Any) -> None:
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.mixer = HyenaMixer(width, **filters)

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        return self.out_proj(self.mixer(self.in_proj(x), cu_seqlens=cu_seqlens))


class Layer(nn.Module):
    def __init__(self, width: int, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = nn.RMSNorm(width), mixer
        self.mlp_norm, self.mlp = nn.RMSNorm(width), GatedMLP(width, 2 * width)

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), cu_seqlens=cu_seqlens)
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    """Evo 2's short, medium and long filters and a Mamba mixer, each followed by an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        groups = width // CHANNELS_IN_A_GROUP
        short, medium = (Hyena(width, taps=taps, groups=groups) for taps in (7, 128))
        self.embedding = nn.Embedding(START + 1, width)
        self.layers = nn.ModuleList(Layer(width, m) for m in (short, medium, MambaMixer(width), Hyena(width, modes=16)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, len(BASES))
        nn.init.zeros_(self.head.weight)

    def forward(self, tokens: Tensor, cu_seqlens: Tensor) -> Tensor:
        """Return the logits of each packed token's successor."""
        x = self.embedding(tokens)[None]
        for layer in self.layers:
            x = layer(x, cu_seqlens)
        return self.head(self.norm(x))[0]

    @torch.no_grad()
    def keep_stable(self) -> None:
        """An optimiser's step can push a log-pole above 0, and the filter would then grow without bound."""
        for module in self.modules():
            if isinstance(module, HyenaMixer) and module.log_poles is not None:
                module.log_poles.clamp_(max=0)


def _hyena(mixer: Any, z: Tensor) -> Tensor:
    weights = mixer.residues if mixer.taps is None else mixer.taps
    return hyena_reference.block(z, mixer.short_weight, mixer.short_bias, weights, mixer.log_poles, mixer.skip, z.dtype)


def _mamba(mixer: Any, hidden: Tensor) -> Tensor:
    x, z = mixer.in_proj(hidden).mT.chunk(2, 1)
    x = mamba_reference.causal_conv1d(x, mixer.conv1d.weight[:, 0], mixer.conv1d.bias, "silu", dtype=x.dtype)[0]
    step, B, C = mixer.x_proj(x.mT).split([mixer.dt_rank, mixer.d_state, mixer.d_state], -1)
    inputs = (x, mixer.dt_proj(step).mT, -mixer.A_log.exp(), B.mT, C.mT, mixer.D, z)
    return mixer.out_proj(mamba_reference.selective_scan(*inputs, delta_softplus=True, dtype=x.dtype)[0].mT)


def _one_by_one(definition: Any, mixer: nn.Module, x: Tensor, cu_seqlens: Tensor) -> Tensor:
    return torch.cat([definition(mixer, x[:, start:end]) for start, end in pairwise(cu_seqlens.tolist())], 1)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(nn.functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def reference_twin(model: Model) -> Model:
    """Return a copy that uses no kernel of Ridgeline's, and takes each packed sequence alone."""
    forwards = {HyenaMixer: partial(_one_by_one, _hyena), MambaMixer: partial(_one_by_one, _mamba), GatedMLP: _mlp}
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if type(module) in forwards:
            module.forward = partial(forwards[type(module)], module)
    return twin
