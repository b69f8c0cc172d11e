"""A job gives the same files when it is stopped and run again, or shared among ranks."""

import contextlib
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ridgeline import cli
from ridgeline.distributed import work_queue
from ridgeline.io import resume_file
from ridgeline.models import Evo2
from ridgeline.models.evo2 import passes
from ridgeline.models.evo2.jobs.model_choice import ModelChoice
from tests.cli.evo2 import STORED, near, table, write_fasta
from tests.common import DATA, torchrun
from tests.models import arc

RECORDS = {f"r{i}": arc.dna(length, i) for i, length in enumerate([150, 30, 30, 190, 5, 120, 100])}
JOBS = {
    "score in.fa -o out.tsv --track out.bg.gz --both-strands": ["out.tsv", "out.bg.gz"],
    "variants in.fa calls.csv --window 100 -o out.tsv": ["out.tsv"],
    "embed in.fa --layer blocks.1 --layer norm -o out.safetensors": ["out.safetensors"],
    "generate in.fa --length 5 --samples 2 -o out.fa": ["out.fa"],
}
SCORE = next(iter(JOBS))
KILLED_AFTER_TWO = """
import os, signal, sys
from ridgeline import cli
from ridgeline.io.resume_file import ResumeFile
add = ResumeFile.add
ResumeFile.add = lambda file, unit, x: add(file, unit, x) if unit < 2 else os.kill(os.getpid(), signal.SIGKILL)
cli.main(sys.argv[1:])
"""
# Rank 0 takes no unit until the other has taken one, so that the work is shared however they are scheduled.
SHARED = """
import sys
from ridgeline import cli
from ridgeline.distributed.work_queue import WorkQueue
claim = WorkQueue.claim
def claim_later(queue, unit):
    if queue.is_first:
        queue._store.wait(["claim/2"])
    return claim(queue, unit)
WorkQueue.claim = claim_later
cli.main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _inputs(command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(cli.__file__).parents[2]), prepend=":")
    write_fasta(RECORDS)
    calls = "".join(f"{name},4,{bases[3]},N\n" for name, bases in RECORDS.items())
    Path("calls.csv").write_text(f"chrom,pos,ref,alt\n{calls}")


def take(names):
    contents = [Path(name).read_bytes() for name in names]
    for name in names:
        Path(name).unlink()
    return contents


@contextlib.contextmanager
def storing(most=None):
    """Yield the numbers of the units that are stored. Ctrl-C comes after so many."""
    add, units, calls = resume_file.ResumeFile.add, [], count()

    def add_or_stop(file, unit, content):
        if next(calls) == most:
            raise KeyboardInterrupt
        units.append(unit)
        add(file, unit, content)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resume_file.ResumeFile, "add", add_or_stop)
        yield units


@pytest.mark.parametrize("line", JOBS, ids=lambda line: line.split()[0])
def test_an_interrupted_job_goes_on_with_its_own_chunks(command, line):
    with storing() as every:
        command(f"{line} --chunk-size 32")
    expected = take(JOBS[line])
    with storing(2):
        command(f"{line} --chunk-size 32", status=130)
    assert not any(Path(name).exists() for name in JOBS[line])
    with storing() as rest:
        assert "going on from" in command(line).err
    assert rest == every[2:] and take(JOBS[line]) == expected
    assert not list(Path().glob("*out*"))


def test_a_killed_job_goes_on_under_torchrun(command):
    command(f"{SCORE} --chunk-size 32")
    expected, arguments = take(JOBS[SCORE]), command.arguments(f"{SCORE} --chunk-size 32")
    assert (
        subprocess.run([sys.executable, "-c", KILLED_AFTER_TWO, *arguments], check=False).returncode == -signal.SIGKILL
    )
    Path("shared.py").write_text(SHARED)
    done = torchrun("shared.py", *arguments)
    assert done.stderr.count("going on from") == done.stderr.count("1,250 of 1,250 bases") == 1
    assert take(JOBS[SCORE]) == expected


def test_a_result_larger_than_the_store_takes(monkeypatch):
    monkeypatch.setattr(work_queue, "_PIECE_BYTES", 3)
    store = torch.distributed.HashStore()
    first, second = (work_queue.WorkQueue(store, rank, 2) for rank in range(2))
    assert [second.claim(0), first.claim(0), first.claim(1), second.claim(1)] == [True, False, True, False]
    assert list(first.arrived()) == []
    second.send(0, b"0123456789")
    second.leave()
    assert list(first.remaining()) == [(0, b"0123456789")]


def test_another_job_does_not_take_the_results(command):
    with storing(1):
        command(f"{SCORE} --chunk-size 32", status=130)
    assert "both_strands was True and is False" in command.refusal(SCORE.removesuffix("--both-strands"))
    assert "chunk_size was 32 and is 64" in command.refusal(f"{SCORE} --chunk-size 64")
    torch.save(STORED | {"norm.scale": STORED["norm.scale"] * 2}, "small.pt")
    assert "(weights was" in command.refusal(SCORE)
    write_fasta(RECORDS | {"r6": arc.dna(100)})
    assert "; bases was" in command.refusal(SCORE)


def test_a_job_that_is_running_or_a_file_that_is_not_its_own(command):
    with resume_file.opened(Path("out.tsv.unfinished")), pytest.raises(SystemExit):
        command(SCORE)
    assert "another process is running this job" in command.capsys.readouterr().err
    Path("out.tsv.unfinished").write_text("my own notes")
    assert "not a database" in command.refusal(SCORE)


def test_a_failure_to_write_keeps_the_old_output_and_the_results(command, monkeypatch):
    Path("out.tsv").write_text("earlier")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("No space left on device")))
        command(SCORE)
    assert Path("out.tsv").read_text() == "earlier"
    monkeypatch.setattr(passes, "run", None)  # nothing is computed again
    command(SCORE)
    assert len(table(Path("out.tsv").read_text())[1]) == len(RECORDS)


@pytest.mark.parametrize("real_device", ["portable"], indirect=True)
def test_the_frozen_files_of_format_1(command):
    frozen = DATA / "evo2-jobs-format-1"
    shutil.copytree(DATA / "evo2-format-1", "model")
    for name in ("in.fa", "calls.csv", "scores.tsv.unfinished"):
        shutil.copy(frozen / name, name)
    command.options = ["--model", "model", "--device", "cpu", "--chunk-size", "8"]
    with storing() as units:
        command("score in.fa -o scores.tsv --track track.bedgraph")
    assert units == [1, 2]
    command("variants in.fa calls.csv --window 16 -o effects.tsv")
    for name in ("scores.tsv", "track.bedgraph", "effects.tsv"):
        (description, _), (earlier, _) = (table(path.read_text()) for path in (Path(name), frozen / name))
        assert (earlier | {"ridgeline": description["ridgeline"]}).items() <= description.items()
        now, then = (path.read_text().split("\n", 1)[1].split() for path in (Path(name), frozen / name))
        for cell, old in zip(now, then, strict=True):
            assert cell == old or float(cell) == near(float(old))
    command("embed in.fa --layer blocks.3 -o vectors.safetensors")
    torch.testing.assert_close(
        *map(load_file, ("vectors.safetensors", frozen / "vectors.safetensors")), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("real_device", ["portable"], indirect=True)
@pytest.mark.parametrize(
    ("asked", "given"), [(None, "cuda:1"), ("cuda", "cuda:1"), ("cuda:0", "cuda:0"), ("cpu", "cpu")]
)
def test_each_rank_takes_its_own_gpu(monkeypatch, asked, given):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("LOCAL_RANK", "3")
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "set_device": lambda _: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(Evo2, "random", lambda size, device, **_: device)
    assert str(ModelChoice("random:tiny", device=asked).load()) == given
