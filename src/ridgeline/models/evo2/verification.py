"""Arc's loss test, which shows whether a released model is right on this device."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import torch

from ridgeline.models.evo2 import files
from ridgeline.models.evo2.api import Evo2

TOLERANCE = 0.001
ARC_LOSSES = {
    "evo2_1b_base": 0.5019531,
    "evo2_7b_base": 0.3520508,
    "evo2_7b": 0.3476563,
    "evo2_20b": 0.2166748,
    "evo2_40b_base": 0.2149658,
    "evo2_40b": 0.2159424,
}


class Outcome(NamedTuple):
    name: str
    losses: dict[str, float]  # by sequence, in nats a base

    @property
    def loss(self) -> float:
        return sum(self.losses.values()) / len(self.losses)

    @property
    def expected(self) -> float:
        return ARC_LOSSES[self.name]

    @property
    def passes(self) -> bool:
        return abs(self.loss - self.expected) <= TOLERANCE  # false for NaN


def sequences() -> dict[str, str]:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())["sequences"]


def verify(source: str, config: str | None, device: torch.device | str | None) -> Outcome:
    if (name := files.model_name(source)) not in ARC_LOSSES:
        raise ValueError(
            f"Arc has published no loss for {name}; the model's name must be one of {', '.join(ARC_LOSSES)}"
        )
    model, given = Evo2.from_pretrained(source, config=config, device=device), sequences()
    losses = -model.score(given.values()).bfloat16()  # as Arc's are rounded
    return Outcome(name, dict(zip(given, losses.tolist(), strict=True)))
