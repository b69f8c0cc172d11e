"""Evo 2's training steps with their optimiser, and its smaller weights: large on a GPU, and tiny elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ridgeline.bench import baselines, evo2, generation
from ridgeline.bench.jobs import GIB, Contender, Job, Prepared, weight_bytes
from ridgeline.models import Evo2, Training
from ridgeline.models.evo2.adapter_files import Base
from ridgeline.models.evo2.training.data import Window
from ridgeline.models.evo2.training.parallel import Team
from ridgeline.models.evo2.training.trainable import Adapters, AllWeights
from ridgeline.models.evo2.training.trainer import Trainer

_LEARNING_RATE = 1e-5
_START_LIMIT = 0.01  # nats a base


def _steps(device: torch.device, size: str, options: Training) -> Prepared:
    """Every step has the same windows, so its loss must start at their score, and fall."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    genome = evo2.dna(options.batch_size * options.length).encode()
    windows = [Window(genome, start, start + options.length) for start in range(0, len(genome), options.length)]
    model = Evo2.random(size, device=device, dtype=dtype)
    start = -float(model.score([window.bases().decode() for window in windows]).mean())
    if options.method == "full":
        AllWeights(model := Evo2.random(size, device=device, dtype=torch.float32), dtype)
    else:
        Adapters(model, options, Base(size, None, None, ""))
    # The targets for LoRA are for a GPU that the model nearly fills.
    trainer = Trainer(model, options, Team(device), dtype, checkpointing=True if options.method == "lora" else None)
    losses: list[float] = []

    def step() -> None:
        losses.append(trainer.step(windows, _LEARNING_RATE)[0])

    def errors(_: None) -> dict[str, tuple[float, float]]:
        rise = trainer.validate(windows) - losses[0]
        return {
            "the first loss": (abs(losses[0] - start), _START_LIMIT),
            "the loss has not fallen": (float(not rise < 0), 0),
        }

    return Prepared(Contender(step, weight_bytes(model)), errors, {})


def _smaller(prepare: Callable[..., Prepared], device: torch.device, size: str, weights: str, *rest: Any) -> Prepared:
    """The model is made here, so that it is freed after its job."""
    return prepare(evo2.Models(device, size, weights), *rest)


def jobs(device: torch.device, quick: bool) -> Iterator[Job]:
    if quick:
        return
    on_gpu = device.type == "cuda"
    window, sizes = (8192, generation.GPU_SIZES) if on_gpu else (64, generation.CPU_SIZES)

    def job(name: str, size: str, prepare: Callable[[str], Prepared], targets: dict[str, float], **rest: Any) -> Job:
        size = size if on_gpu else "tiny"
        return Job(name, size, partial(prepare, size), targets if on_gpu else {}, **rest)

    def training(name: str, size: str, method: str, rows: int, length: int, targets: dict[str, float]) -> Job:
        prepare = partial(_steps, device, options=Training(method=method, batch_size=rows, length=length))
        return job(
            f"{name}, {rows} x {length:,}", size, prepare, targets, tokens=rows * length, is_long=length > window
        )

    def scoring(weights: str, length: int, gib: float) -> Job:
        def prepare(size: str) -> Prepared:
            return _smaller(evo2.prepare_long, device, size, weights, length)

        return job(f"score {length:,} in {weights}", "40b", prepare, {"peak_bytes": gib * GIB}, is_long=True)

    def generating(size: str) -> Prepared:
        return _smaller(generation.prepare_evo2, device, size, "nvfp4", sizes.new_tokens, sizes.bases, 1, 1, False)

    yield training("train all weights", "1b", "full", 4, window, {"tokens_s": 70_000})
    if baselines.optional("peft") is not None:
        yield training("train LoRA", "7b", "lora", 1, window, {"tokens_s": 13_000, "peak_bytes": 18.0 * GIB})
        yield training("train LoRA", "7b", "lora", 1, 16 * window, {"peak_bytes": 75.0 * GIB})
    yield job("generate in nvfp4", "7b", generating, {"tokens_s": 560}, tokens=sizes.new_tokens)
    yield scoring("nvfp4", window, 29)
    yield scoring("fp8", 16 * window, 50)
