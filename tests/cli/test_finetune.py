"""ridgeline finetune, export and compare."""

import json
import math
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from ridgeline import cli, models
from ridgeline.models import Evo2
from ridgeline.models.evo2.training.trainer import Trainer
from tests import other_gpus
from tests.cli.evo2 import near, table, write_fasta
from tests.common import DATA, torchrun
from tests.models import arc
from tests.models.test_model import assert_near

pytest.importorskip("peft")
MOTIF = "ACCGTTTAGC"
RECORDS = {f"r{i}": (MOTIF * 20)[i : i + length] for i, length in enumerate([150, 30, 31, 97, 5, 120, 64])}
HELD_OUT = (MOTIF * 7)[3:]
RUN = "finetune in.fa --validation held.fa --length 64 --batch-size 3 --steps 6 --save-every 2 --learning-rate 0.01"
METHODS = ["lora", "full"]
on_the_cpu = pytest.mark.parametrize("real_device", ["portable"], indirect=True)
# It dies once a checkpoint's files are written, before the record names them.
KILLED = """
import os, signal, sys
from ridgeline import cli
from ridgeline.io import tables
write = tables.write_table
tables.write_table = lambda *given: write(*given) if len(given[3]) < 5 else os.kill(os.getpid(), signal.SIGKILL)
cli.main(sys.argv[1:])
"""
# Each run is a command and its last step. One process group serves all, since starting it takes longest.
RANKS = """
import gc, json, sys
import torch.distributed as dist, torch.distributed.nn
from ridgeline import cli
from ridgeline.models.evo2.training.folder import RunFolder
save, runs = RunFolder.save, json.loads(sys.argv[1])
def save_and_stop(folder, *given, **options):
    save(folder, *given, **options)
    if folder.log[-1].step == last:
        raise KeyboardInterrupt
RunFolder.save = save_and_stop
dist.init_process_group("gloo")
for arguments, last in runs:
    assert cli.main(arguments) == (130 if last else 0)
gc.collect()
dist.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def _inputs(command):
    write_fasta(RECORDS)
    write_fasta({"held": HELD_OUT}, "held.fa")


def weights_in(folder):
    return load_file(next(Path(folder).glob("*model.safetensors")))


def log_of(folder):
    return table(Path(folder, "log.tsv").read_text())[1]


def using(command, folder, line, status=0):
    command.options, options = ["--model", folder, *command.options[4:]], command.options
    try:
        return command(line, status)
    finally:
        command.options = options


def stop_at(monkeypatch, step, action):
    calls, own = [], Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda *given: (calls.append(1), len(calls) == step and action(given[0]), own(*given))[2]
    )


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("options", ["", "--method full", "--weights nvfp4", "--weights fp8 --rank 3"])
def test_the_result_has_learnt_and_serves_every_command(command, options):
    shown = command(f"{RUN} {options} -o tuned").err
    assert re.search(r"step 6 of 6, loss \d.* bases/s, 0:00:00 left", shown)
    assert not Path("tuned/checkpoints").exists() and Path("tuned/loss.png").stat().st_size > 5000
    log = log_of("tuned")
    first, last = (float(log[i]["held_out_loss"]) for i in (0, 6))
    assert last < first - 1 and [bool(row["held_out_loss"]) for row in log] == [True, False] * 3 + [True]

    write_fasta({"a": HELD_OUT[:64], "b": HELD_OUT[64:]}, "windows.fa")
    assert -sum(float(row["sum"]) for row in table(using(command, "tuned", "score windows.fa").out)[1]) / 65 == near(
        last
    )
    assert using(command, "tuned", "generate held.fa --length 5").out.startswith(">held")
    using(command, "tuned", "embed held.fa --layer blocks.3.mlp.l3 -o out.safetensors")
    using(command, "tuned", "export -o out.pt")
    exported = Evo2.from_pretrained("out.pt", config="out.yml", device="cpu")
    assert -float(exported.score([HELD_OUT[:64], HELD_OUT[64:]], reduce="sum").sum()) / 65 == pytest.approx(
        last, abs=0.03
    )
    assert "already holds" in command(f"{RUN} {options} -o tuned").err


@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_needs_fp8(command, method):
    Path("small.yml").write_text(yaml.safe_dump(arc.keys(max_seqlen=200, use_fp8_input_projections=True)))
    write_fasta({"held": HELD_OUT[:64]}, "held.fa")
    command(f"{RUN} --method {method} -o tuned")
    scores = [
        table(each.out)[1][0]["mean"] for each in (command("score held.fa"), using(command, "tuned", "score held.fa"))
    ]
    # On Hopper a rounding of FP8's input may fall the other way.
    assert [-float(log_of("tuned")[i]["held_out_loss"]) for i in (0, 6)] == pytest.approx(
        list(map(float, scores)), rel=2e-3
    )
    using(command, "tuned", "export -o out.pt" + " --base small.pt" * (method == "full"))
    exported = Evo2.from_pretrained("out.pt", config="out.yml", device=command.options[5], dtype=torch.float32)
    assert float(exported.score([HELD_OUT[:64]])) == pytest.approx(float(scores[1]), abs=0.05)


@on_the_cpu
def test_peft_loads_the_adapters_and_the_base_may_move(command):
    import peft

    models.finetune(
        "in.fa",
        "tuned",
        models.Training(length=64, steps=2, learning_rate=0.01),
        model="small.pt",
        config="small.yml",
        device="cpu",
    )
    base = Evo2.from_pretrained("small.pt", config="small.yml", device="cpu")
    untuned, expected = base.log_probs(HELD_OUT), peft.PeftModel.from_pretrained(base, "tuned").log_probs(HELD_OUT)
    assert not torch.allclose(untuned, expected, atol=0.01)
    Path("small.pt").rename("moved.pt")
    with pytest.raises(FileNotFoundError, match="is gone; name it with base="):
        Evo2.from_pretrained("tuned")
    assert_near(Evo2.from_pretrained("tuned", base="moved.pt", device="cpu").log_probs(HELD_OUT), expected)
    torch.save(arc.checkpoint() | {"norm.scale": torch.ones(arc.WIDTH)}, "other.pt")
    with pytest.raises(ValueError, match="that they were trained on"):
        Evo2.from_pretrained("tuned", base="other.pt", device="cpu")


@pytest.mark.parametrize("method", METHODS)
def test_a_stopped_run_goes_on_to_the_same_weights(command, monkeypatch, method):
    command(f"{RUN} --method {method} --dtype bfloat16 -o whole")
    stop_at(monkeypatch, 4, interrupt)
    command(f"{RUN} --method {method} --dtype bfloat16 -o parts", status=130)
    assert "going on from step 2" in command(f"{RUN} --method {method} --dtype bfloat16 --checkpointing -o parts").err
    torch.testing.assert_close(weights_in("parts"), weights_in("whole"), rtol=0, atol=0)
    assert log_of("parts") == log_of("whole")


def test_a_kill_while_saving(command, pytestconfig):
    command(f"{RUN} -o whole")
    program = other_gpus.preamble(pytestconfig) + KILLED
    killed = subprocess.run([sys.executable, "-c", program, *command.arguments(f"{RUN} -o parts")], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert "going on from step 2" in command(f"{RUN} -o parts").err
    torch.testing.assert_close(weights_in("parts"), weights_in("whole"), rtol=1e-4, atol=1e-5)  # threads may differ


@pytest.mark.parametrize("method", METHODS)
def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(command, monkeypatch, capsys, method):
    stop_at(monkeypatch, 4, lambda trainer: next(iter(trainer.parameters.values())).data.fill_(math.nan))
    with pytest.raises(SystemExit, match="2"):
        command(f"{RUN} --method {method} -o tuned")
    assert "the loss is nan at step 4, and tuned holds the model of step 2" in capsys.readouterr().err
    assert [path.name for path in Path("tuned/checkpoints").iterdir()] == ["step-2"]
    assert Evo2.from_pretrained("tuned").log_probs(HELD_OUT).isfinite().all()


@on_the_cpu
def test_two_ranks_match_one(command, monkeypatch):
    """The first of each method's runs starts alone, and the second ends alone."""
    runs = []
    for method in METHODS:
        command(f"{RUN} --method {method} -o {method}")
        with monkeypatch.context() as patch:
            stop_at(patch, 3, interrupt)
            command(f"{RUN} --method {method} -o {method}-data", status=130)
        runs.append((command.arguments(f"{RUN} --method {method} --chunk-size 40 -o {method}-data"), 0))
        runs.append(
            (command.arguments(f"{RUN} --method {method} --context-parallel 2 --checkpointing -o {method}-context"), 4)
        )
    Path("three.yml").write_text(yaml.safe_dump(arc.keys(hidden_size=48, num_attention_heads=3)))
    uneven = [*RUN.split(), "--model", "random:three.yml", "--device", "cpu", "--steps", "2", "-o"]
    assert cli.main([*uneven, "alone"]) == 0
    runs.append(([*uneven, "three-heads", "--context-parallel", "2"], 0))
    Path("ranks.py").write_text(RANKS)
    torchrun("ranks.py", json.dumps(runs), GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.testing.assert_close(weights_in("three-heads"), weights_in("alone"), rtol=1e-3, atol=1e-3)
    for method in METHODS:
        assert "going on from step 4" in command(f"{RUN} --method {method} -o {method}-context").err
        for folder in (f"{method}-data", f"{method}-context"):
            for column in ("loss", "gradient_norm"):
                found, expected = ([float(row[column]) for row in log_of(each)[1:]] for each in (folder, method))
                assert found == near(expected), (folder, column)
            torch.testing.assert_close(weights_in(folder), weights_in(method), rtol=1e-3, atol=1e-3)


@on_the_cpu
def test_the_frozen_run_of_format_1(command):
    shutil.copytree(DATA / "evo2-format-2" / "adapters", "tuned")
    line = "finetune in.fa --validation held.fa --length 64 --rank 1 --steps 4 --save-every 2 --learning-rate 0.01"
    assert "going on from step 2" in using(command, str(DATA / "evo2-format-1"), f"{line} -o tuned").err
    using(command, str(DATA / "evo2-format-1"), f"{line} -o whole")
    torch.testing.assert_close(weights_in("tuned"), weights_in("whole"), rtol=1e-3, atol=1e-3)


@on_the_cpu
@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{RUN} --method full --weights fp8 -o out", "frozen"),
        (f"{RUN} --fp8 all -o out", "no gradients"),
        (f"{RUN} --length 201 -o out", "trained on 200"),
        (f"{RUN} --context-parallel 2 -o out", "use torchrun"),
        (f"{RUN} --device cpu,cpu -o out", "one device"),
        (f"{RUN} -o in.fa", "is a file"),
        ("finetune masked.fa --repeat-weight 0 -o out", "no A, C, G or T with any weight to train on"),
        ("export -o small.pt", "overwrite"),
        ("compare in.fa", "nothing to compare"),
    ],
)
def test_refusals(command, line, words):
    write_fasta({"a": "acgtNNNN", "b": "NNacgt"}, "masked.fa")
    assert words in command.refusal(line)


@on_the_cpu
def test_no_other_run_or_model_is_replaced(command, capsys):
    command("export -o model")
    command(f"{RUN} --steps 1 -o tuned")
    for model, line, words in (
        (None, f"{RUN} -o model", "would be lost"),
        (None, f"{RUN} -o tuned", "steps was 1 and is 6"),
        (None, "export -o tuned", "would be lost"),
        ("tuned", f"{RUN} -o tuned", "starts from"),
        ("model", "export --weights fp8 -o model", "made from"),
    ):
        with pytest.raises(SystemExit, match="2"):
            command(line) if model is None else using(command, model, line)
        assert words in capsys.readouterr().err


def test_compare(command):
    figures = {}
    for kind in ("fp8", "nvfp4"):
        shown = command(f"compare in.fa --weights {kind} --bases 180 --dense-device cpu").out
        dense, small = map(float, re.search(rf"on 178 bases: (\S+) dense, (\S+) {kind}", shown).groups())
        figures[kind] = float(re.search(r"dense model: (\S+)", shown)[1])
        for loss, option in ((dense, ""), (small, f"--weights {kind}")):
            description, rows = table(command(f"score in.fa {option}").out)
            assert loss == pytest.approx(-sum(float(row["sum"]) for row in rows[:2]) / 178, abs=1e-3)
        assert description["rounded_to"] == kind
    assert 0 < figures["fp8"] < figures["nvfp4"]
