"""Evo 2's whole jobs, through the public calls: at the 7B's size on a GPU, and tiny elsewhere."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ridgeline.bench import baselines, evo2_baselines
from ridgeline.bench.jobs import GIB, Contender, Job, Prepared, weight_bytes
from ridgeline.integrations.patching import accelerate, restore
from ridgeline.models import Evo2
from ridgeline.models.evo2 import fp8
from ridgeline.models.evo2.scoring import log_probs_of

_BATCH, _SITES = 8, 2
# Random weights give nearly the same mean for any sequence, and nearly no effect in a long window. So each job is also
# checked where errors show: base by base, or in short windows. Unrelated results would differ by 1.4 of their spread.
_SPREAD_LIMITS = {"auto": 0.15, "all": 0.6}
_MEAN_LIMITS = {"auto": 0.01, "all": 0.05}  # nats a base
_CHECKED_WINDOW, _CHECKED_SITES, _EFFECTS_LIMIT = 32, 8, 0.5


def dna(length: int) -> str:
    return "".join(random.Random(0).choices("ACGT", k=length))


def over_spread(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).square().mean().sqrt() / expected.std())


class Models:
    """Made on first use, and shared by the jobs."""

    def __init__(self, device: torch.device, size: str = "7b", weights: str | None = None) -> None:
        self.device, self.size, self._weights = device, size if device.type == "cuda" else "tiny", weights
        self.window = 8192 if device.type == "cuda" else 256

    @cached_property
    def own(self) -> Evo2:
        return Evo2.random(self.size, device=self.device, weights=self._weights)

    @cached_property
    def vortex(self) -> Any:
        if self.device.type == "mps" or baselines.vortex() is None:
            return None
        with evo2_baselines.vortex_on(self.device):
            return evo2_baselines.twin(self.own)

    def log_probs(self, sequences: Sequence[str]) -> Tensor:
        """Return vortex's, or without it those of one plain pass of Ridgeline's model."""
        tokens = torch.tensor([list(sequence.encode()) for sequence in sequences], device=self.device)
        if self.vortex is None:
            return log_probs_of(self.own(tokens)[:, :-1], tokens[:, 1:])
        with evo2_baselines.vortex_on(self.device):
            return log_probs_of(self.vortex(tokens)[0][:, :-1], tokens[:, 1:])

    def accelerated(self, call: Callable[[], Tensor]) -> Tensor:
        accelerate(self.vortex)
        try:
            return call()
        finally:
            restore(self.vortex)

    def baselines(self, calls: dict[str, Callable[[], Tensor]]) -> dict[str, Contender]:
        return {name: Contender(call, weight_bytes(self.own)) for name, call in calls.items() if self.vortex}


def _scoring(models: Models, fp8: str) -> Prepared:
    genome, window = dna(_BATCH * models.window), models.window
    batch = [genome[start : start + window] for start in range(0, len(genome), window)]
    model = models.own if fp8 == "auto" else Evo2.random(models.size, device=models.device, fp8=fp8)

    def errors(scores: Tensor) -> dict[str, tuple[float, float]]:
        expected = models.log_probs(batch[-1:])[0]
        return {
            "each base": (over_spread(model.log_probs(batch[-1]), expected), _SPREAD_LIMITS[fp8]),
            "the score": (abs(float(scores[-1] - expected.mean())), _MEAN_LIMITS[fp8]),
        }

    calls = {"vortex": lambda: models.log_probs(batch).mean(1)}
    if fp8 == "auto":
        calls["vortex, accelerated"] = partial(models.accelerated, calls["vortex"])
    return Prepared(Contender(partial(model.score, batch), weight_bytes(model)), errors, models.baselines(calls))


def _variants(models: Models) -> Prepared:
    genome = dna(2 * models.window)

    def alleles(sites: int) -> list[tuple[int, list[str]]]:
        """Return each site, counted from 0, with the reference's base first."""
        places = range(models.window, models.window + sites)
        return [(site, sorted("ACGT", key=genome[site].__ne__)) for site in places]

    def own(sites: int, window: int) -> Tensor:
        variants = [(site + 1, ref, alt) for site, (ref, *alts) in alleles(sites) for alt in alts]
        return models.own.score_variants(genome, variants, window=window)

    def notebook(sites: int, window: int) -> Tensor:
        """As in Arc's BRCA1 notebook: a whole window for each site's reference, and one for each of its alleles."""
        half = window // 2
        windows = [genome[at - half : at] + x + genome[at + 1 : at + half] for at, four in alleles(sites) for x in four]
        means = models.log_probs(windows).mean(1).view(sites, -1)
        return (means[:, 1:] - means[:, :1]).flatten()

    def errors(effects: Tensor) -> dict[str, tuple[float, float]]:
        short = _CHECKED_SITES, _CHECKED_WINDOW
        return {
            "short windows": (over_spread(own(*short), notebook(*short)), _EFFECTS_LIMIT),
            "the effects": (float((effects[:3] - notebook(1, models.window)).abs().max()), _MEAN_LIMITS["auto"]),
        }

    contender = Contender(partial(own, _SITES, models.window), weight_bytes(models.own))
    return Prepared(contender, errors, models.baselines({"vortex": partial(notebook, _SITES, models.window)}))


def prepare_long(models: Models, length: int) -> Prepared:
    genome, model = dna(length), models.own
    start = model.log_probs(genome[: min(models.window, length // 2)], chunk_size=models.window)  # in one plain pass
    model.log_probs(genome[: 4 * models.window], chunk_size=2 * models.window)  # compiles the kernels that carry states

    def errors(terms: Tensor) -> dict[str, tuple[float, float]]:
        return {
            "the first bases": (over_spread(terms[: len(start)], start), _SPREAD_LIMITS["auto"]),
            "terms that are not finite": (float((~terms.isfinite()).sum()), 0),
        }

    return Prepared(Contender(partial(model.log_probs, genome), weight_bytes(model)), errors, {})


def jobs(device: torch.device, quick: bool) -> Iterator[Job]:
    models, on_gpu = Models(device), device.type == "cuda"

    def job(name: str, prepare: Callable[..., Prepared], targets: dict[str, float], **rest: Any) -> Job:
        return Job(name, models.size, partial(prepare, models), targets if on_gpu else {}, **rest)

    scoring = f"score {_BATCH} x {models.window:,}"
    yield job(scoring, partial(_scoring, fp8="auto"), {"speed_up": 1.6})
    if quick:
        return
    if fp8.runs_on(device):
        yield job(f"{scoring}, fp8='all'", partial(_scoring, fp8="all"), {"speed_up": 2.2})
    yield job(f"3 alleles at {_SITES} sites, windows of {models.window:,}", _variants, {"speed_up": 2.4})
    targets = {32: {"peak_bytes": 20.0 * GIB}, 128: {"time_s": 110.0, "peak_bytes": 34.0 * GIB}}
    for windows in targets if on_gpu else [32]:
        length = windows * models.window
        yield job(f"score {length:,}", partial(prepare_long, length=length), targets[windows], is_long=True)
