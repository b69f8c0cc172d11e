"""Evo 2's whole jobs in ridgeline bench, at the size that a CPU gets."""

import json

import pytest
import torch

from ridgeline import cli
from ridgeline.bench import evo2, finetune, jobs, timing
from ridgeline.generation.step import ResidualStream
from ridgeline.models import Evo2
from ridgeline.runtime import device as devices


@pytest.fixture(autouse=True)
def _short_and_on_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "best_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(timing, "bandwidth", lambda device: 1e4)
    monkeypatch.setattr(jobs, "ROUNDS", 1)


def test_jobs_are_stored_resumed_and_shown(vortex, tmp_path, capsys, monkeypatch):
    path = tmp_path / "results.json"
    assert cli.main(["bench", "evo2", "--json", str(path)]) == 0
    found = json.loads(path.read_text())
    assert [list(job["peers"]) for job in found["jobs"]] == [
        ["vortex", "vortex, accelerated"],
        ["vortex"],
        ["vortex"],
        [],
    ]
    assert all(cost["time_s"] > 0 for job in found["jobs"] for cost in (job, *job["peers"].values()))
    assert found["jobs"][0]["error"]["each base"]["found"] < 1e-4  # so vortex has the same weights
    monkeypatch.setattr(jobs, "measure", None)
    assert cli.main(["bench", "evo2", "--json", str(path), "--resume"]) == 0
    assert json.loads(path.read_text())["jobs"] == found["jobs"]
    capsys.readouterr()
    assert cli.main(["show", str(path), "--markdown"]) == 0
    assert f"| score 8 x 256 | tiny | {found['jobs'][0]['time_s']:#.4g} |" in capsys.readouterr().out


def test_wrong_results_fail_the_command_without_vortex_too(monkeypatch, capsys):
    def reversed_results(method):
        return lambda *inputs, **options: method(*inputs, **options).flip(0)

    monkeypatch.setattr(evo2.baselines, "vortex", lambda: None)
    for name in ("log_probs", "score_variants"):
        monkeypatch.setattr(Evo2, name, reversed_results(getattr(Evo2, name)))
    assert cli.main(["bench", "evo2"]) == 1
    assert capsys.readouterr().err.count("wrong result") == 4


def test_targets_are_judged():
    cost = {"time_s": 2, "peak_bytes": 3 * 2**30}
    job = {"name": "n", "model": "m", **cost, "error": {"passes": True}, "peers": {"vortex": cost | {"time_s": 3}}}
    cells = jobs.cells(job | {"targets": {"speed_up": 1.6, "time_s": 2, "peak_bytes": 2**31}})
    assert cells[2:] == ["2.000", "3.0", "1.6x MISSED, 2 s met, 2 GiB MISSED", "vortex: 1.50x the time, 3.0 GiB"]
    cells = jobs.cells(job | {"tokens": 6000, "targets": {"tokens_s": 3400}})
    assert cells[2:5] == ["2.000 (3,000 tokens/s)", "3.0", "3,400 tokens/s MISSED"]


def test_generation(vortex, tmp_path):
    path = tmp_path / "results.json"
    assert cli.main(["bench", "generation", "--json", str(path)]) == 0
    found = {job["name"]: job for job in json.loads(path.read_text())["jobs"]}
    assert list(found["Evo 2, 16 prompts"]["peers"]) == ["vortex"] and found["Evo 2, 16 prompts"]["tokens"] == 16 * 8
    assert list(found["Llama, NVFP4"]["peers"]) == ["transformers", "compiled static cache"]
    assert all(cost["time_s"] > 0 for job in found.values() for cost in (job, *job["peers"].values()))


def test_a_wrong_step_fails_the_command(monkeypatch, capsys):
    project = ResidualStream.project
    monkeypatch.setattr(evo2.baselines, "vortex", lambda: None)
    monkeypatch.setattr(ResidualStream, "project", lambda *given: [y.flip(1) for y in project(*given)])
    assert cli.main(["bench", "generation"]) == 1
    assert capsys.readouterr().err.count("wrong result") == 9


def test_fine_tuning_and_smaller_weights(tmp_path, monkeypatch, capsys):
    path = tmp_path / "results.json"
    assert cli.main(["bench", "finetune", "--json", str(path)]) == 0
    assert [job.get("tokens") for job in json.loads(path.read_text())["jobs"]] == [256, 64, 1024, 8, None, None]
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: None)
    monkeypatch.setattr(finetune, "_smaller", None)
    assert cli.main(["bench", "finetune"]) == 1
    assert capsys.readouterr().err.count("wrong result") == 3
