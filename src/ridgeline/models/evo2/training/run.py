"""The whole of a fine-tuning run."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ridgeline.io.extras import require
from ridgeline.models.evo2 import adapter_files, compression, files, placement
from ridgeline.models.evo2 import config as configs
from ridgeline.models.evo2.api import Evo2
from ridgeline.models.evo2.jobs.model_choice import ModelChoice, own_device
from ridgeline.models.evo2.passes import unheard
from ridgeline.models.evo2.training import folder as folders
from ridgeline.models.evo2.training import parallel
from ridgeline.models.evo2.training.data import Data
from ridgeline.models.evo2.training.folder import LogEntry, RunFolder
from ridgeline.models.evo2.training.options import Training
from ridgeline.models.evo2.training.trainable import Adapters, AllWeights
from ridgeline.models.evo2.training.trainer import Trainer
from ridgeline.runtime.checks import integer

Progress = Callable[[LogEntry, int], None]
Notice = Callable[[str], None]


def _base(choice: ModelChoice, model: Evo2) -> adapter_files.Base:
    """A path is made absolute, and a configuration is copied, so that the result loads from any folder."""
    is_local = files.is_local(choice.source) and not choice.is_random
    source = str(Path(choice.source).expanduser().absolute()) if is_local else choice.source
    keys = None if choice.config is None else configs.vortex_keys(model.config)
    return adapter_files.Base(source, keys, compression.kind_of(model), adapter_files.fingerprint(model))


@dataclass(frozen=True)
class Run:
    """The fields after `options` change the result only by rounding, so a run may go on with others."""

    choice: ModelChoice
    sequences: Path
    validation: Path | None
    output: Path
    options: Training
    save_every: int
    context_parallel: int
    checkpointing: bool | None

    def _placement(self) -> placement.Placement:
        """Refuse what can be refused before anything is read."""
        choice = self.choice
        for name in ("save_every", "context_parallel"):
            integer(name, getattr(self, name), 1)
        if self.validation is not None and self.options.held_out != Training.held_out:
            raise ValueError("give either held_out or validation")
        if choice.fp8 != "auto":
            raise ValueError("fp8='all' has no gradients; for smaller weights, train adapters with weights='fp8'")
        if choice.weights and self.options.method == "full":
            raise ValueError(f"weights in {choice.weights} are frozen; train adapters on them, or leave them dense")
        for name in ("matplotlib", *(["peft"] if self.options.method == "lora" else [])):
            require(name, "finetune")
        place = placement.choose(own_device(choice.device), choice.dtype, choice.fp8, choice.weights)
        if len(place.devices) > 1:
            raise ValueError("a run takes one device; for several GPUs, start it with torchrun")
        if Path(choice.source).expanduser().resolve() == self.output.resolve():
            raise ValueError(f"{self.output} is the model that the run starts from; choose another folder")
        folders.require_usable(self.output)
        return place

    def _prepare(self, data: Data, team: parallel.Team, dtype: torch.dtype) -> tuple[Any, Trainer, RunFolder]:
        choice, options = self.choice, self.options
        if is_full := options.method == "full":  # FSDP moves only each rank's shard to its GPU
            choice = replace(choice, dtype=torch.float32, device="cpu" if team.size > 1 else choice.device)
        model = choice.load()
        if options.length > model.config.context:
            raise ValueError(f"length is {options.length:,}, and the model was trained on {model.config.context:,}")
        base = _base(choice, model)
        trainable = AllWeights(model, dtype) if is_full else Adapters(model, options, base)
        trainer = Trainer(model, options, team, dtype, choice.chunk_size, self.checkpointing)
        facts = {"model": base.fingerprint, "weights": base.weights, "dtype": str(dtype), "bases": data.digest}
        return trainable, trainer, RunFolder(self.output, asdict(options) | facts, team)

    def _train(
        self, data: Data, team: parallel.Team, dtype: torch.dtype, progress: Progress, notice: Notice
    ) -> list[LogEntry]:
        for message in data.notices:
            notice(message)
        trainable, trainer, folder = self._prepare(data, team, dtype)
        log = folder.log

        def finite(value: float, what: str, step: int) -> float:
            if not math.isfinite(value):
                saved = next((entry.step for entry in reversed(log) if entry.held_out_loss is not None), 0)
                kept = f"{self.output} holds the model of step {saved:,}" if saved else "nothing was saved"
                raise FloatingPointError(
                    f"the {what} is {value} at step {step:,}, and {kept}; try a lower learning rate"
                )
            return value

        if not log:
            log.append(LogEntry(0, 0, None, None, None, finite(trainer.validate(data.validation), "held-out loss", 0)))
        elif log[-1].step < data.steps:
            notice(f"going on from step {log[-1].step:,}")
            folder.load(trainer)
        else:
            notice(f"{self.output} already holds this run's result")
        if trainer.recomputed:
            notice(f"{trainer.recomputed} blocks are recomputed in the backward pass, which saves memory")
        progress(log[-1], data.steps)
        for step, windows in islice(enumerate(data.batches(), 1), log[-1].step, None):
            rate, bases = self.options._rate(step, data.steps), sum(window.length for window in windows)
            loss, norm = trainer.step(windows, rate)
            entry = LogEntry(
                step, log[-1].bases + bases, rate, finite(loss, "loss", step), finite(norm, "gradient", step)
            )
            if step % self.save_every and step < data.steps:
                log.append(entry)
            else:
                log.append(
                    entry._replace(held_out_loss=finite(trainer.validate(data.validation), "held-out loss", step))
                )
                trainable.write(self.output, team.rank == 0)
                folder.save(trainer, is_last=step == data.steps)
            progress(log[-1], data.steps)
        return log

    def __call__(self, progress: Progress, notice: Notice) -> list[LogEntry]:
        place = self._placement()
        data = Data(self.sequences, self.validation, self.options)
        with parallel.joined(place.devices[0], self.context_parallel) as team:
            listeners = (progress, notice) if team.rank == 0 else (unheard, unheard)
            return self._train(data, team, place.dtype, *listeners)


def finetune(
    sequences: str | os.PathLike[str],
    output: str | os.PathLike[str],
    options: Training | None = None,
    *,
    model: str | os.PathLike[str] = "evo2_7b",
    config: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    weights: str | None = None,
    validation: str | os.PathLike[str] | None = None,
    save_every: int = 100,
    chunk_size: int | None = None,
    context_parallel: int = 1,
    checkpointing: bool | None = None,
    progress: Progress | None = None,
) -> list[LogEntry]:
    """Fine-tune Evo 2 on a FASTA file, into a folder that `Evo2.from_pretrained` loads, and return the log.

    The same call goes on with a run that was stopped. Under torchrun, every rank makes it.

    Args:
        model: A `source` of `Evo2.from_pretrained`, which also describes `device` and `weights`.
            `"random:tiny"` and the like start from random weights.
        config: For one of Arc's files under another name: one of evo2's YAML files, or a released name.
        dtype: Of the activations, and of weights that are frozen. Those that are trained are float32.
        validation: A FASTA file to hold out, in place of a share of `sequences`.
        save_every: Steps between validations. Each also writes the model, the log and a checkpoint.
        chunk_size: The most bases of one pass, unless a window has more. It changes the result only by rounding.
        context_parallel: The ranks that share each window.
        checkpointing: Whether all blocks or none are recomputed in the backward pass. By default as many as must be.
        progress: Hears each entry of the log and the number of steps, on rank 0.

    Raises:
        FloatingPointError: If a loss or a gradient is not finite. The folder keeps what was last saved.
    """
    config_name, device_name = (None if each is None else str(each) for each in (config, device))
    choice = ModelChoice(str(model), config_name, device_name, dtype, chunk_size=chunk_size, weights=weights)
    inputs = Path(sequences).expanduser(), None if validation is None else Path(validation).expanduser()
    run = Run(
        choice, *inputs, Path(output).expanduser(), options or Training(), save_every, context_parallel, checkpointing
    )
    return run(progress or unheard, unheard)
