"""Run a job in units, which are the same in every run. So it can be resumed or shared out, and gives the same file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ridgeline.distributed.work_queue import WorkQueue
from ridgeline.io import outputs, resume_file
from ridgeline.io.extras import require
from ridgeline.io.sequences import Fasta
from ridgeline.models.evo2 import files, passes
from ridgeline.models.evo2.api import Evo2
from ridgeline.models.evo2.jobs.model_choice import ModelChoice

FORMAT = 1  # of the outputs and the resume file. Cutting a job into other units would change the second.
CHUNKS_A_UNIT = 4  # the GPU idles between units, while a result is stored
Result = dict[str, Tensor]
T = TypeVar("T")


class Unit(NamedTuple):
    bases: int
    compute: Callable[[passes.Progress], Result]


class Job(Protocol):
    fasta: Fasta
    inputs: list[Path]
    outputs: list[Path | None]  # the main one first
    notices: list[str]  # about the inputs

    def prepare(self, model: Evo2) -> tuple[dict[str, Any], int]:
        """Refuse what this model cannot do. Return all else that decides the results, and the bases to go through."""

    def units(self, model: Evo2, chunk_size: int) -> Iterator[Unit]: ...

    def write(self, description: dict[str, Any], results: Iterator[Result]) -> str:
        """Write the outputs from the units' results, in order. Return a summary."""


class Listener(Protocol):
    def notice(self, message: str) -> None: ...

    def progress(self, computed: float, resumed: int, total: int) -> None:
        """Hear the bases that this run has computed, those that an earlier one had, and the whole job's."""


def grouped(items: Iterable[T], bases: Callable[[T], int], chunk_size: int) -> Iterator[tuple[int, list[T]]]:
    """Yield the bases and the items of each unit."""
    return passes.grouped(items, bases, CHUNKS_A_UNIT * chunk_size)


def _serialised(result: Result) -> bytes:
    return require("safetensors.torch", "evo2").save({name: x.cpu().contiguous() for name, x in result.items()})


def _prepare(job: Job, choice: ModelChoice, earlier: dict[str, Any] | None) -> tuple[Evo2, dict[str, Any], int]:
    model = choice.load()
    options, total = job.prepare(model)
    # Rounding depends on the chunks, so the first run's stay whatever memory is free now.
    chosen = earlier["chunk_size"] if earlier and choice.chunk_size is None else choice.chunk_size
    description = {"format": FORMAT, **options, **choice.describe(model)}
    return model, description | {"chunk_size": passes.chunk_size(model, chosen), "bases": job.fasta.digest()}, total


def _help(job: Job, choice: ModelChoice, queue: WorkQueue) -> None:
    """Rank 0 sends its plan once it has the model, so that only one rank downloads it."""
    planned, done = queue.receive_plan()
    model, description, _ = _prepare(job, choice, planned)
    if differences := resume_file.differences(planned, description):
        raise ValueError(f"this rank has another job than rank 0: {differences}")
    done = set(done)
    for number, unit in enumerate(job.units(model, description["chunk_size"])):
        if number not in done and queue.claim(number):
            queue.send(number, _serialised(unit.compute(passes.unheard)))
    queue.leave()


def _compute(
    units: Iterator[Unit], total: int, stored: resume_file.ResumeFile, queue: WorkQueue, listener: Listener
) -> None:
    done, sizes, computed, resumed = set(stored.units()), list[int](), 0.0, 0

    def advance(bases: float) -> None:
        nonlocal computed
        computed += bases
        listener.progress(computed, resumed, total)

    def collect(results: Iterator[tuple[int, bytes]]) -> None:
        for number, content in results:
            stored.add(number, content)
            advance(sizes[number])

    for number, unit in enumerate(units):
        sizes.append(unit.bases)
        if number in done:
            resumed += unit.bases
        elif queue.claim(number):
            advance(0)
            stored.add(number, _serialised(unit.compute(advance)))
            collect(queue.arrived())
    collect(queue.remaining())


@torch.no_grad()
def run(job: Job, choice: ModelChoice, listener: Listener, version: str) -> None:
    if not (queue := WorkQueue.join()).is_first:
        _help(job, choice, queue)
        return
    unfinished = resume_file.beside(job.outputs[0])
    outputs.check([*job.outputs, unfinished], [*job.inputs, *choice.files()])
    for message in job.notices:
        listener.notice(message)
    if choice.is_random:
        listener.notice("the weights are random, so the results mean nothing")
    if choice.source == files.TOY and not files.is_local(files.TOY):
        listener.notice("this model is a toy, which knows only a few phages")
    with resume_file.opened(unfinished) as stored:
        model, description, total = _prepare(job, choice, earlier := stored.description())
        if earlier and (differences := resume_file.differences(earlier, description)):
            raise ValueError(
                f"{unfinished} holds a stopped run of another job ({differences}); delete it to start anew"
            )
        if earlier:
            listener.notice(f"going on from {unfinished}")
        stored.describe(description)
        queue.send_plan([description, stored.units()])
        _compute(job.units(model, description["chunk_size"]), total, stored, queue, listener)
        results = map(require("safetensors.torch", "evo2").load, stored.results())
        listener.notice(job.write({"ridgeline": version} | description, results))
