"""The ridgeline command and the benchmark behind it."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

import ridgeline
from ridgeline import cli
from ridgeline.bench import (
    accuracy,
    hadamard,
    hyena,
    mamba,
    mlp,
    nvfp4,
    resume_file,
    run,
    shape_cliffs,
    timing,
    training,
    training_problems,
)
from ridgeline.bench.results import identity
from ridgeline.cli.progress import progress_bar
from ridgeline.models.evo2 import fp8
from ridgeline.ops.hyena import api
from ridgeline.runtime import device as devices
from tests.common import DATA


@pytest.fixture
def small_cases(monkeypatch, real_device):
    settings = [hyena.Setting(taps, 32, 700, with_baselines=real_device.type == "cpu") for taps in (7, 128, None)]
    cases = [make(s) for make in (hyena.filter_case, hyena.block_case, hyena.fft_case) for s in settings]
    monkeypatch.setitem(run.FAMILIES, "hyena", lambda device, quick: cases)
    monkeypatch.setattr(devices, "best_device", lambda: real_device)
    monkeypatch.setattr(timing, "bandwidth", lambda device: 1e4)
    return cases


def test_info(capsys):
    assert cli.main(["info"]) == 0
    lines = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert lines["torch"] == torch.__version__
    assert lines["hyena"].startswith(
        "CUDA kernels" if torch.cuda.is_available() else "PyTorch fallback (the kernels need"
    )


def test_info_lines_up_and_does_not_speak_of_cuda_on_rocm(monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Instinct")
    monkeypatch.setattr(devices, "best_device", lambda: torch.device("cuda:0"))
    monkeypatch.setattr(devices, "why_no_kernels", devices.why_no_kernels.__wrapped__)
    assert cli.main(["info"]) == 0
    output = capsys.readouterr().out
    assert "this PyTorch is built for ROCm" in output and "sm_" not in output and "cuda" not in output
    assert len({re.match(r"\S+ +", line).end() for line in output.splitlines()}) == 1


def test_bench_writes_what_show_reads(small_cases, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert cli.main(["bench", "hyena", "--quick", "--json", str(path)]) == 0
    assert "[8/9] hyena: fft_conv" in capsys.readouterr().err
    results = json.loads(path.read_text())
    assert [case["name"] for case in results["cases"]] == [case.name for case in small_cases]
    assert all(0 < case["error"]["rms"] < 0.01 and case["time_us"] > 0 for case in results["cases"])
    assert cli.main(["show", str(path)]) == 0
    assert "block, 16 modes" in capsys.readouterr().out


def broken(case, error):
    def build(device):
        raise error

    return replace(case, build=build)


def stored(path):
    return json.loads(path.read_text())


@pytest.fixture
def three_cases(small_cases, tmp_path):
    """Return the command that runs them, its file, and that of an unfinished run."""
    del small_cases[3:]
    path = tmp_path / "results.json"
    return ["bench", "hyena", "--json", str(path)], path, tmp_path / "results.json.unfinished"


def test_a_stopped_run_is_kept_and_resumed(small_cases, three_cases, capsys):
    (command, path, unfinished), cases = three_cases, list(small_cases)
    path.write_text("an older run")
    small_cases[1] = broken(cases[1], KeyboardInterrupt)
    assert cli.main(command) == 130
    assert "add --resume" in capsys.readouterr().err
    assert path.read_text() == "an older run"
    assert cli.main(["show", str(unfinished)]) == 0
    assert "stopped with 2 of its cases left" in capsys.readouterr().out

    (first,) = stored(unfinished)["cases"]
    with pytest.raises(SystemExit, match="2"):
        cli.main(command)
    assert "holds a stopped run; add --resume" in capsys.readouterr().err
    small_cases[:2] = broken(cases[0], AssertionError), cases[1]
    assert cli.main([*command, "--resume"]) == 0
    assert "made in 2 parts" in capsys.readouterr().out
    assert stored(path)["cases"][0] == first
    assert [case["name"] for case in stored(path)["cases"]] == [case.name for case in cases]
    assert not unfinished.exists()


def test_a_run_that_is_killed_has_left_its_cases(small_cases, three_cases, monkeypatch):
    (command, _, unfinished), build, seen = three_cases, small_cases[2].build, []
    monkeypatch.setattr(resume_file, "_SECONDS_BETWEEN_WRITES", 0)
    small_cases[2] = replace(small_cases[2], build=lambda device: seen.append(stored(unfinished)) or build(device))
    assert cli.main([*command, "--resume"]) == 0
    assert (len(seen[0]["cases"]), seen[0]["unreached"]) == (2, 1)


def test_a_failing_case_costs_no_other_and_is_tried_again(small_cases, three_cases, capsys):
    (command, path, _), sound = three_cases, small_cases[1]
    small_cases[1] = broken(sound, IndexError("[/the cause]"))
    assert cli.main(command) == 1
    assert f"failed: {sound.name}" in capsys.readouterr().err
    assert [case.get("skipped") for case in stored(path)["cases"]] == [None, "IndexError: [/the cause]", None]
    assert cli.main(["show", str(path), "--markdown"]) == 1
    assert "| IndexError: [/the cause] |" in capsys.readouterr().out
    small_cases[:] = [sound]
    assert cli.main([*command, "--resume"]) == 0
    assert [case["error"]["passes"] for case in stored(path)["cases"]] == [True] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": "Other"}, "device was Other"),
        ({"quick": True}, "--quick was True"),
        ({"versions": {}}, "torch was"),
        ({"cases": [{}]}, "is damaged"),
    ],
)
def test_an_unlike_or_damaged_run_is_not_resumed(three_cases, real_device, capsys, change, message):
    command, _, unfinished = three_cases
    unfinished.write_text(json.dumps(run.start(real_device, False) | change))
    with pytest.raises(SystemExit, match="2"):
        cli.main([*command, "--resume"])
    assert message in capsys.readouterr().err
    assert stored(unfinished).items() >= change.items()


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("quick", [False, True])
def test_no_two_cases_could_be_taken_for_each_other(kind, quick, monkeypatch):
    monkeypatch.setattr(fp8, "runs_on", lambda device: True)  # which would ask a GPU that may not be there
    for family, cases in run.FAMILIES.items():
        rows = [run._described(family, case, torch.device("cpu"), 1) for case in cases(torch.device(kind), quick)]
        assert len(set(map(identity, rows))) == len(rows), family


@pytest.mark.parametrize("factor", [1.02, float("nan")])
def test_a_wrong_result_fails_the_command(small_cases, monkeypatch, capsys, tmp_path, factor):
    del small_cases[1:]
    right = api.hyena_fir
    monkeypatch.setattr(api, "hyena_fir", lambda *arguments: factor * right(*arguments))
    assert cli.main(["bench", "hyena", "--json", str(tmp_path / "results.json")]) == 1
    assert "WRONG" in capsys.readouterr().out
    assert "NaN" not in (tmp_path / "results.json").read_text()


@pytest.mark.parametrize("wrong", [False, True])
def test_the_mamba_cases_check_every_gradient(small_cases, monkeypatch, capsys, wrong):
    setting = mamba.Setting(2, 8, 40)
    cases = [mamba.scan_case(setting, passes) for passes in ("forward", "backward", "both passes")]
    cases += [mamba.conv_case(setting, passes) for passes in ("forward", "backward")]
    cases += mamba.step_cases(mamba.Setting(2, 8, 1))
    monkeypatch.setitem(run.FAMILIES, "mamba", lambda device, quick: cases)
    monkeypatch.setattr(mamba, "_REFERENCE_CHUNK", 3 * 2 * 40 * 16)
    if wrong:
        right = mamba.operations.SCAN_BACKWARD
        monkeypatch.setattr(mamba.operations, "SCAN_BACKWARD", lambda *call: [*right(*call)[:-1], 2 * right(*call)[-1]])
    assert cli.main(["bench", "mamba"]) == wrong
    assert capsys.readouterr().out.count("WRONG") == wrong


@pytest.mark.parametrize("wrong", [False, True])
def test_the_training_cases_check_their_results(small_cases, monkeypatch, capsys, wrong):
    fir, modal = (training_problems.Setting("filter", taps, 32, 300, torch.float32) for taps in (7, None))
    block, scan = replace(modal, kind="block"), replace(fir, kind="scan")
    builds = [
        (s, training._backward) for s in (fir, block, replace(fir, kind="fft_conv"), replace(fir, kind="modal_filter"))
    ]
    builds += [(modal, training._against_vortex), (block, partial(training._packed, 4, True))]
    builds += [(setting, partial(training._shard, both)) for setting in (fir, block, scan) for both in (False, True)]
    cases = [
        training._case(setting, str(i), build, [1], baseline_target=99) for i, (setting, build) in enumerate(builds)
    ]
    monkeypatch.setitem(run.FAMILIES, "training", lambda device, quick: cases)
    if wrong:
        monkeypatch.setattr(training._Mirror, "gather", lambda _, own: own.new_ones(3, *own.shape))
    assert cli.main(["bench", "training"]) == wrong
    output = capsys.readouterr().out
    assert output.count("WRONG") == 6 * wrong
    assert "under" in output


@pytest.mark.parametrize("wrong", [False, True])
def test_the_nvfp4_cases_check_their_results(small_cases, monkeypatch, capsys, wrong):
    setting = nvfp4.Setting(256, 128, dtype=torch.float32)
    cases = [nvfp4.linear_case(setting, 3), nvfp4.gemv_case(setting._replace(matrices=2))]
    monkeypatch.setitem(run.FAMILIES, "nvfp4", lambda device, quick: [*cases, *nvfp4.conversion_cases(setting)])
    if wrong:
        right = nvfp4.reference.dequantize  # which every case's check goes through
        monkeypatch.setattr(nvfp4.reference, "dequantize", lambda *arguments: 1.01 * right(*arguments))
    assert cli.main(["bench", "nvfp4"]) == wrong
    output = capsys.readouterr().out
    assert "2 matrices of 256 x 128" in output
    assert output.count("WRONG") == 5 * wrong


@pytest.mark.parametrize("wrong", [False, True])
def test_the_mlp_cases_check_their_results(small_cases, monkeypatch, capsys, wrong):
    setting = mlp.Setting(40, 128, 256, torch.float32, slow_baselines=False)
    cases = [mlp.inference_case(setting), mlp.packed_case(setting), mlp.training_case(setting, recompute=True)]
    monkeypatch.setitem(run.FAMILIES, "mlp", lambda device, quick: cases)
    if wrong:
        right = mlp.gated_mlp
        monkeypatch.setattr(mlp, "gated_mlp", lambda *arguments, **options: right(*arguments, "gelu", **options))
    assert cli.main(["bench", "mlp"]) == wrong
    output = capsys.readouterr().out
    assert "rows 40, hidden 128, intermediate 256" in output
    assert "failed" not in output
    assert output.count("WRONG") == 3 * wrong


@pytest.mark.parametrize("wrong", [False, True])
def test_the_hadamard_cases_check_their_results(small_cases, monkeypatch, capsys, wrong):
    setting = hadamard.Setting(torch.float32, 2**14)
    cases = [hadamard.size_case(setting, 40, None), *list(hadamard._option_cases(setting))[1::5]]
    cases.append(hadamard._quantize_case(setting, 32, has_scale=False))
    monkeypatch.setitem(run.FAMILIES, "hadamard", lambda device, quick: cases)
    monkeypatch.setattr(hadamard.baselines, "optional", lambda name: ridgeline.compat.fast_hadamard_transform)
    if wrong:
        right = hadamard.reference.hadamard
        monkeypatch.setattr(hadamard.reference, "hadamard", lambda *call, **named: right(*call, **named).flip(-1))
    assert cli.main(["bench", "hadamard"]) == wrong
    output = capsys.readouterr().out
    assert "hadamard: float32, 2^14 values" in output
    assert "failed" not in output
    assert output.count("WRONG") == 4 * wrong


@pytest.mark.gpu
def test_humming_computes_the_same_product():
    pytest.importorskip("humming")
    instance = nvfp4.linear_case(nvfp4.Setting(4096, 4096), 16).build(torch.device("cuda:0"))
    exact = instance.reference(torch.float64)
    assert accuracy.measure(instance.baselines["humming"]()(), exact, exact).rms < 0.01


@pytest.mark.parametrize("real_device", ["portable"], indirect=True)
def test_the_baseline_computes_the_same_thing(small_cases, real_device, vortex):
    for case in small_cases:
        instance = case.build(real_device)
        exact = instance.reference(torch.float64)
        assert accuracy.measure(instance.baselines["vtx"]()(), exact, exact).rms < 0.01, case.name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "nope"], "there is no family 'nope'"),
        (["bench", "neighbours", "--quick"], "neighbours has cases only on a GPU"),
        (["bench", "--resume"], "--resume needs --json"),
        (["bench", "--json", "missing/results.json"], "cannot write"),
        (["bench", "--plot", "missing/chart.png"], "cannot write"),
        (["bench", "--plot", "chart.txt"], "must end in .png"),
        (["bench", "--json", "both.svg", "--plot", "./both.svg"], "--plot would overwrite the results"),
        (["show", "both.svg", "--plot", "both.svg"], "--plot would overwrite the results"),
        (["show", "missing.json"], "No such file"),
        (["show", __file__], "is not JSON"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_names_are_text(tmp_path, monkeypatch, capsys):
    matplotlib = pytest.importorskip("matplotlib")
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    monkeypatch.setenv("COLUMNS", "200")
    found, name = stored(DATA / "results-format-1.json"), "[/b] [red]:smile: $a_$ a|b"
    found["device"] = found["cases"][0]["name"] = name
    (tmp_path / "odd.json").write_text(json.dumps(found))
    assert cli.main(["show", str(tmp_path / "odd.json"), "--plot", str(tmp_path / "chart.svg")]) == 0
    assert capsys.readouterr().out.count(name) >= 2 and name in (tmp_path / "chart.svg").read_text()
    assert cli.main(["show", str(tmp_path / "odd.json"), "--markdown"]) == 0
    assert "$a_$ a\\|b |" in capsys.readouterr().out

    monkeypatch.setenv("FORCE_COLOR", "1")  # the progress bar shows only on a terminal
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar() as progress:
        progress(name, 1, 2)
    assert name in capsys.readouterr().err


def test_a_chart_shows_baselines_and_losses(small_cases, monkeypatch, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    build = small_cases[3].build
    small_cases[:] = [
        replace(small_cases[3], build=lambda device: replace(build(device), baselines={"idle": lambda: str}))
    ]
    monkeypatch.setattr(timing, "device_us", lambda contenders, *_: [1.0 if contenders[0][0] is str else 9.0])
    assert cli.main(["bench", "hyena", "--plot", str(tmp_path / "chart.svg")]) == 0
    chart = (tmp_path / "chart.svg").read_text()
    assert all(text in chart for text in ("Hyena block, 7 taps", "idle", "The worst losses"))


def test_a_cliff_is_reported(small_cases, monkeypatch, tmp_path, capsys):
    base = training_problems.Setting("filter", 7, 32, 300, torch.float32)
    changes = {"rows of 100": {"batch": 3, "length": 100}, "ten times the length": {"length": 3000}}
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setitem(run.FAMILIES, "neighbours", lambda *_: shape_cliffs._sequences("few", base, changes, [True]))
    times = iter((10.0, 20.0, 105.0))
    monkeypatch.setattr(timing, "device_us", lambda *_: [next(times)])
    assert cli.main(["bench", "neighbours", "--json", str(tmp_path / "results.json")]) == 0
    assert capsys.readouterr().out.count("its neighbour") == 1
    assert cli.main(["show", str(tmp_path / "results.json"), "--markdown"]) == 0
    assert "rows of 100 **2.00**; ten times the length 1.05" in capsys.readouterr().out


def test_a_file_of_format_1_opens(capsys):
    assert cli.main(["show", str(DATA / "results-format-1.json")]) == 0
    assert "vtx: " in capsys.readouterr().out
    assert cli.main(["show", str(DATA / "results-format-1.json"), "--markdown"]) == 0
    assert "| vtx |" in capsys.readouterr().out


@pytest.mark.parametrize(("version", "message"), [(2, "has format 2"), (1, "is damaged: KeyError('device')")])
def test_a_newer_or_damaged_file_is_refused(tmp_path, capsys, version, message):
    (tmp_path / "new.json").write_text(json.dumps({"format": version, "cases": []}))
    with pytest.raises(SystemExit):
        cli.main(["show", str(tmp_path / "new.json")])
    assert message in capsys.readouterr().err
