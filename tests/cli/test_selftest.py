"""`ridgeline selftest`."""

import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ridgeline
from ridgeline.bench import selftest_cases, untimed
from ridgeline.bench.selftest_cases import Check
from ridgeline.cli import main
from tests.common import GPUS, launched_sources

HOPPER_ONLY = {"wgmma_gemm.cu", "persistent_gemm.cu"}


def test_every_check_passes(real_device, capsys):
    status = main(["selftest", "--device", str(real_device)])
    report = capsys.readouterr().out
    assert status == 0, report
    assert report.splitlines()[-1].startswith("PASS: ")
    assert torch.__version__ in report
    assert ("portable" in report) == (real_device.type == "cpu")


def off_by_a_tenth(device):
    instance = untimed.attention(device)
    return replace(instance, run=lambda: 1.1 * instance.run())


def not_a_number(device):
    instance = untimed.attention(device)
    return replace(instance, run=lambda: torch.nan * instance.run())


def raises(device):
    return replace(untimed.attention(device), run=lambda: 1 // 0)


def warns(device):
    warnings.warn_explicit("does without", UserWarning, "", 0, module="ridgeline.ops")
    return untimed.attention(device)


@pytest.mark.parametrize(
    ("build", "line"),
    [
        (off_by_a_tenth, "FAIL decoding: bad [portable]: its error is "),
        (not_a_number, "FAIL decoding: bad [portable]: its error is nan"),
        (raises, "FAIL decoding: bad [portable]: ZeroDivisionError"),
        (lambda device: 1 // 0, "FAIL decoding: bad []: ZeroDivisionError"),
        (warns, "WARNING does without"),
    ],
)
def test_a_fault_is_named_and_the_other_checks_go_on(monkeypatch, capsys, build, line):
    checks = [Check("decoding", name, torch.bfloat16, each) for name, each in (("bad", build), ("good", untimed.top_k))]
    monkeypatch.setattr(selftest_cases, "checks", lambda device: checks)
    assert main(["selftest", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert line in report
    assert f"{1 + (build is warns)} of 2 pass" in report
    assert "FAIL: 2 checks" in report


@pytest.mark.parametrize("gpu", [GPUS[0], GPUS[2]], ids=lambda gpu: f"sm_{gpu.architecture}")
def test_the_checks_reach_every_kernel(monkeypatch, gpu):
    launched, cpu = launched_sources(monkeypatch, gpu), torch.device("cpu")
    for name in ("mm", "addmm"):  # which are slow in bf16 on a CPU, and whose results do not matter here
        monkeypatch.setattr(torch, name, lambda *_, out: out)
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda total, *_, **__: total)
    with torch.no_grad():
        for check in selftest_cases.checks(cpu):
            check.build(cpu).run()
    missed = {path.name for path in set(Path(ridgeline.__file__).parent.rglob("*.cu")) - launched}
    assert missed == (set() if gpu is GPUS[2] else HOPPER_ONLY | {"to_fp8.cu"})
