"""A run's folder: what it was started with, its log and plot, and the checkpoint that it goes on from."""

from __future__ import annotations

import json
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ridgeline.io import checkpoints, outputs, resume_file, tables
from ridgeline.models.evo2.training.parallel import Team
from ridgeline.models.evo2.training.trainer import Trainer

FORMAT = 1
_RECORD, _LOG, _PLOT, _CHECKPOINTS = "finetune.json", "log.tsv", "loss.png", "checkpoints"


class LogEntry(NamedTuple):
    """One step of `finetune`. Step 0 has only the held-out loss of the model as it came.

    Attributes:
        bases: Of all steps so far.
        loss: In nats a base, on this step's windows, before it changed the weights.
        held_out_loss: After this step, if it was validated.
    """

    step: int
    bases: int
    learning_rate: float | None
    loss: float | None
    gradient_norm: float | None
    held_out_loss: float | None = None


def read_record(folder: Path) -> dict[str, Any] | None:
    """Return the description of the run that a folder holds, and its log up to its checkpoint."""
    if not (folder / _RECORD).exists():
        return None
    record = checkpoints.read_json(folder / _RECORD)
    if (version := record.get("format")) != FORMAT:
        raise ValueError(f"{folder / _RECORD} has format {version}, and this Ridgeline reads {FORMAT}; upgrade it")
    return record


def require_usable(folder: Path) -> None:
    """Refuse a folder whose files a run would replace."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, expected a folder")
    if read_record(folder) is None and folder.exists():
        for path in folder.iterdir():
            if checkpoints.is_of_a_checkpoint(path.name) or path.name.startswith(
                ("adapter_", _LOG, _PLOT, _CHECKPOINTS)
            ):
                raise FileExistsError(f"{folder} already holds {path.name}, which would be lost; choose another folder")


def _state(trainer: Trainer) -> dict[str, Any]:
    """Loading fills these tensors in place, so Adam's are made if it has none yet."""
    found = {}
    for name, parameter in trainer.parameters.items():
        moments = trainer.optimizer.state[parameter]
        if not moments:
            moments["step"] = torch.zeros((), device=parameter.device if parameter.is_cuda else "cpu")
            moments |= {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        found[name] = {"value": parameter.detach(), **moments}
    return found


def _plot(log: list[LogEntry], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for field, label, style in (("loss", "training", "-"), ("held_out_loss", "held out", "o-")):
        points = [(entry.step, getattr(entry, field)) for entry in log if getattr(entry, field) is not None]
        axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1, markersize=4)
    axes.set(xlabel="step", ylabel="loss, nats a base")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with outputs.replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=130)


class RunFolder:
    """The record is replaced last, and names the checkpoint. So a kill at any time leaves one that is whole."""

    def __init__(self, path: Path, description: dict[str, Any], team: Team) -> None:
        self._path, self._description, self._team = path, json.loads(json.dumps(description)), team
        record = read_record(path)
        self.log = [LogEntry(*entry) for entry in record["log"]] if record else []
        if record and self.log and (differences := resume_file.differences(record["description"], self._description)):
            raise ValueError(f"{path} holds another run ({differences}); choose another folder")
        team.wait()
        if team.rank == 0 and not self.log:
            path.mkdir(parents=True, exist_ok=True)
            self._write_record()

    def _write_record(self) -> None:
        with outputs.text_file(self._path / _RECORD) as file:
            json.dump({"format": FORMAT, "description": self._description, "log": self.log}, file)

    def _checkpoint(self) -> Path:
        return self._path / _CHECKPOINTS / f"step-{self.log[-1].step}"

    def _transfer(self, direction: str, trainer: Trainer) -> None:
        from torch.distributed import checkpoint

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*single process")
                getattr(checkpoint, direction)(
                    _state(trainer), checkpoint_id=self._checkpoint(), no_dist=self._team.size == 1
                )
        except checkpoint.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if not isinstance(cause, Exception):  # Ctrl-C
                raise cause from None
            raise OSError(f"cannot {direction} the checkpoint {self._checkpoint()}: {cause}") from None

    def load(self, trainer: Trainer) -> None:
        self._transfer("load", trainer)

    def save(self, trainer: Trainer, is_last: bool) -> None:
        """A finished run keeps no checkpoint, which for all weights is six times the size of the result."""
        if not is_last:
            if self._team.rank == 0:
                shutil.rmtree(self._checkpoint(), ignore_errors=True)  # one that a kill has left unfinished
            self._team.wait()
            self._transfer("save", trainer)
        if self._team.rank == 0:
            tables.write_table(self._path / _LOG, self._description, LogEntry._fields, self.log)
            _plot(self.log, self._path / _PLOT)
            self._write_record()
            if is_last:
                shutil.rmtree(self._path / _CHECKPOINTS, ignore_errors=True)
            for path in (self._path / _CHECKPOINTS).glob("step-*"):
                if path != self._checkpoint():
                    shutil.rmtree(path)
        self._team.wait()
