"""Arc's loss and generation tests, which show whether a released model is right on this device."""

from __future__ import annotations

import json
from operator import eq
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ridgeline.models.evo2 import files
from ridgeline.models.evo2.api import Evo2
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
MATCH_TOLERANCE, _NEW_BASES = 3, 500
ARC_MATCHES = {"evo2_1b_base": 68.0, "evo2_7b": 89.25, "evo2_20b": 93.4, "evo2_40b": 91.15}  # per cent


class Outcome(NamedTuple):
    name: str
    losses: dict[str, float]  # by sequence, in nats a base
    match: float | None = None  # the per cent of generated bases that are the true ones, if that test ran

    @property
    def loss(self) -> float:
        return sum(self.losses.values()) / len(self.losses)

    @property
    def expected(self) -> float | None:
        return ARC_LOSSES.get(self.name)

    @property
    def loss_passes(self) -> bool:
        return self.expected is not None and abs(self.loss - self.expected) <= TOLERANCE  # false for NaN

    @property
    def match_fails(self) -> bool:
        return self.match is not None and abs(self.match - ARC_MATCHES[self.name]) >= MATCH_TOLERANCE


def sequences() -> dict[str, str]:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())["sequences"]


def _match(model: Evo2, whole: list[str], chunk_size: int | None) -> float:
    """Continue the first half of each sequence greedily, and compare with the second by position."""
    halves = [(each[: 2 * (len(each) // 4)], each[2 * (len(each) // 4) :]) for each in whole]
    found = model.generate([prompt for prompt, _ in halves], _NEW_BASES, top_k=1, chunk_size=chunk_size).sequences
    return 100 * fmean(fmean(map(eq, new, true)) for new, (_, true) in zip(found, halves, strict=True))


def verify(choice: ModelChoice, generates: bool) -> Outcome:
    name = str(choice.config if choice.config in RELEASED else files.model_name(choice.source))
    model, given = choice.load(), sequences()
    losses = -model.score(given.values(), chunk_size=choice.chunk_size).bfloat16()  # as Arc's are rounded
    outcome = Outcome(name, dict(zip(given, losses.tolist(), strict=True)))
    if generates and name in ARC_MATCHES and losses.isfinite().all():
        return outcome._replace(match=_match(model, list(given.values()), choice.chunk_size))
    return outcome
