"""examples/train_dna.py, from the FASTA file to the plot."""

import json
import random
import sys

import pytest
import torch

train_dna = pytest.importorskip("train_dna")


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    def run(text, *options):
        (tmp_path / "in.fa").write_text(text)
        files = ["--plot", tmp_path / "loss.png", "--json", tmp_path / "out.json"]
        monkeypatch.setattr(sys, "argv", list(map(str, ["train_dna.py", tmp_path / "in.fa", *files, *options])))
        train_dna.main()
        return json.loads((tmp_path / "out.json").read_text())

    return run


def relatives(count):
    """Copies of one repeated motif, each with its own start, length and mutations."""
    generator = random.Random(0)
    motif = generator.choices("ACGT", k=11) * 20
    genomes = [motif[generator.randrange(11) : generator.randrange(60, 140)] for _ in range(count)]
    mutated = ["".join(generator.choice("ACGTN") if generator.random() < 0.03 else c for c in g) for g in genomes]
    return "".join(f">g{i}\n{genome}\n" for i, genome in enumerate([*mutated, "", "A", "NNN"]))


def test_it_learns_and_follows_the_reference(train, real_device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: real_device.type == "cuda")
    found = train(relatives(14), "--steps", 12, "--bases", 300, "--width", 16, "--learning-rate", 0.02, "--compare")
    own, reference = found["runs"].values()
    assert own["held_out"]["12"] < 0.8 * found["base_frequencies"]
    assert own["training"] == pytest.approx(reference["training"], abs=2e-3)
    assert own["held_out"] == pytest.approx(reference["held_out"], abs=2e-3)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_records_are_held_out_whole_and_nothing_is_lost():
    training, held_out = train_dna.split(["ACGU" * 5 + "A" * i for i in range(9)], 8)
    assert [sum(map(len, part)) for part in (training, held_out)] == [7 * 20 + 28, 20 + 28]
    assert [[len(s) for s in part] for part in train_dna.split(["ACGT" * 20], 64)] == [[64, 6], [10]]
    assert [len(batch) for batch in train_dna.packed([[0] * 3, [0] * 5, [0], [0] * 8], 8)] == [2, 1, 1]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("ACGT", [], "is not FASTA"),
        (">a\nACG\n", [], "too few known bases"),
        (">a\nNNNN\n>b\nACGT\n", [], "too few known bases"),
        (">a\n", [], "too few known bases"),
        (">a\nACGT\n>b\nACGT\n", ["--width", 20], "a multiple of 16"),
        (">a\nACGT\n>b\nACGT\n", ["--plot", "missing/loss.png"], "cannot write"),
        (">a\nACGT\n>b\nACGT\n", ["--plot", "both.png", "--json", "both.png"], "would overwrite"),
        (">a\nACGT\n>b\nACGT\n", ["--plot", "loss.txt"], "ends in .png"),
    ],
)
def test_bad_input_is_refused_before_training(train, capsys, text, options, message):
    with pytest.raises(SystemExit):
        train(text, *options)
    assert message in capsys.readouterr().err
