"""Arc's loss test, which shows whether a released model is right on this device."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from ridgeline.models.evo2 import files
from ridgeline.models.evo2.config import RELEASED
from ridgeline.models.evo2.jobs.model_choice import ModelChoice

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
    def expected(self) -> float | None:
        return ARC_LOSSES.get(self.name)

    @property
    def passes(self) -> bool:
        return self.expected is not None and abs(self.loss - self.expected) <= TOLERANCE  # false for NaN


def sequences() -> dict[str, str]:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())["sequences"]


def verify(choice: ModelChoice) -> Outcome:
    name = choice.config if choice.config in RELEASED else files.model_name(choice.source)
    given = sequences()
    losses = -choice.load().score(given.values(), chunk_size=choice.chunk_size).bfloat16()  # as Arc's are rounded
    return Outcome(str(name), dict(zip(given, losses.tolist(), strict=True)))
