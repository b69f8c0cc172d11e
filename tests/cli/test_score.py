"""ridgeline score and ridgeline embed, against the float64 model."""

import gzip
import json
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from ridgeline.models.evo2.jobs import plot
from tests.cli.evo2 import CONTEXT, STORED, near, table, write_fasta
from tests.models import arc

OVERLAP = 30


def terms(sequence):
    starts = range(CONTEXT - OVERLAP, len(sequence) - OVERLAP, CONTEXT - OVERLAP)
    later = [arc.log_probs(STORED, sequence[start:][:CONTEXT])[OVERLAP - 1 :] for start in starts]
    return torch.cat([arc.log_probs(STORED, sequence[:CONTEXT]), *later]).tolist()


def by_base(sequence, both_strands):
    """Return, for each base, what each strand says of it."""
    found = [[], *([term] for term in terms(sequence))]
    if both_strands:
        for i, term in enumerate(terms(sequence.translate(str.maketrans("ACGT", "TGCA"))[::-1])):
            found[-2 - i].append(term)
    return found


@settings(max_examples=max(settings().max_examples // 3, 1))
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 3, 70, 200, 201, 400]), min_size=1, max_size=4),
    both_strands=st.booleans(),
    chunk_size=st.sampled_from([50, 1000]),
)
def test_the_table_and_the_track(command, lengths, both_strands, chunk_size):
    write_fasta(records := {f"r{i}": arc.dna(length, i) for i, length in enumerate(lengths)})
    strands = "--both-strands" if both_strands else ""
    output = command(f"score in.fa --track out.bg --overlap {OVERLAP} --chunk-size {chunk_size} {strands}")
    (description, rows), track = table(output.out), []
    assert (description["both_strands"], description["overlap"]) == (both_strands, OVERLAP)
    for row, (name, sequence) in zip(rows, records.items(), strict=True):
        assert (row["name"], int(row["length"]), bool(row["note"])) == (name, len(sequence), len(sequence) < 2)
        if len(sequence) < 2:
            assert row["sum"] == row["mean"] == ""
            continue
        expected = by_base(sequence, both_strands)
        total = sum(map(sum, expected)) / (2 if both_strands else 1)
        assert [float(row["sum"]), float(row["mean"])] == near([total, total / (len(sequence) - 1)])
        track += [(f"{name}\t{i}\t{i + 1}", sum(own) / len(own)) for i, own in enumerate(expected) if own]
    lines = [line.rpartition("\t") for line in Path("out.bg").read_text().splitlines()[1:]]
    assert [line[0] for line in lines] == [place for place, _ in track]
    assert [float(line[2]) for line in lines] == near([value for _, value in track])


def test_rna_names_that_look_like_formulas_and_other_kinds_of_file(command):
    write_fasta({"=1+1,x": "acguu", "$\\frac$": "ACGTT"})
    output = command("score in.fa -o out.csv.gz --plot out.svg")
    assert output.out == "" and "each U is read as T" in output.err
    assert "10 of 10 bases" in output.err and "bases/s, 0:00:00 left" in output.err
    description, rows = table(gzip.decompress(Path("out.csv.gz").read_bytes()).decode(), ",")
    assert (description["model"], description["dtype"]) == ("small.pt", "float32")
    assert [row["name"] for row in rows] == ["'=1+1,x", "$\\frac$"]
    assert [float(row["sum"]) for row in rows] == near([sum(terms("ACGTT"))] * 2)
    assert "$\\frac$" in Path("out.svg").read_text()
    assert sorted(map(str, Path().iterdir())) == ["in.fa", "out.csv.gz", "out.svg", "small.pt", "small.yml"]


def test_a_plot_keeps_the_longest_records_in_their_order(monkeypatch):
    monkeypatch.setattr(plot, "_MOST_PANELS", 2)
    monkeypatch.setattr(plot, "_MOST_POINTS", 2)
    drawing = plot.Plot()
    for name, length in {"a": 3, "b": 5, "c": 2, "d": 4}.items():
        drawing.add(name, 1, torch.arange(float(length)))
    assert drawing._panels == [("b", 6, 3, [3, 5.5], [1, 3.5]), ("d", 5, 2, [2.5, 4.5], [0.5, 2.5])]


@pytest.mark.parametrize("pool", ["mean", "last"])
def test_embeddings(command, pool):
    write_fasta(records := {f"r{i}": arc.dna(length) for i, length in enumerate([1, 150, 7, 30])})
    command(f"embed in.fa --layer blocks.2.mlp.l3 --layer blocks.3 --pool {pool} --chunk-size 20 -o out.safetensors")
    with safe_open("out.safetensors", "pt") as file:
        description = json.loads(file.metadata()["ridgeline"])
        assert (description["names"], description["pool"]) == (list(records), pool)
        for layer in ("blocks.2.mlp.l3", "blocks.3"):
            for row, sequence in zip(file.get_tensor(layer), records.values(), strict=True):
                values = arc.outputs(STORED, sequence)[layer]
                assert row.tolist() == near(values.mean(0) if pool == "mean" else values[-1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score long.fa -o out.tsv", "big has 201 bases, and the model was trained on 200; add --overlap"),
        ("score in.fa --overlap 200", "less than the model's context"),
        ("score in.fa --chunk-size 0", "chunk_size"),
        ("score in.fa -o in.fa", "would overwrite"),
        ("score in.fa -o small.pt", "would overwrite"),
        ("score in.fa -o out.png --plot out.png", "would overwrite"),
        ("score in.fa -o nowhere/out.tsv", "writable folder"),
        ("score in.fa -o /dev/null", "must be a file"),
        ("score in.fa --track out.bg", "2 records of in.fa are named a"),
        ("score in.fa --plot out.jpg", "must end in .png"),
        ("score missing.fa", "No such file"),
        ("score in.fa --model random:tiny", "--config is for Arc's"),
        ("embed in.fa --layer blocks.9 -o out.safetensors", "no layer 'blocks.9'"),
        ("embed long.fa --layer blocks.1 -o out.safetensors", "big has 201 bases"),
        ("embed in.fa --layer blocks.1 -o out.npy", "must end in .safetensors"),
    ],
)
def test_refusals(command, line, message):
    Path("in.fa").write_text(">a 1\nACGT\n>a 2\nTTTT\n")
    write_fasta({"small": "ACGT", "big": arc.dna(CONTEXT + 1)}, "long.fa")
    assert message in command.refusal(line)


def test_a_missing_package_names_the_extra(command, monkeypatch):
    write_fasta({"a": "ACGT"})
    monkeypatch.setitem(sys.modules, "Bio.SeqIO.FastaIO", None)
    assert "evo2 extra" in command.refusal("score in.fa")
