"""examples/score_genome.py, from the FASTA file to the scores."""

import gzip
import json
import sys

import evo2_model
import fasta
import pytest
import torch
import yaml

pytestmark = pytest.mark.usefixtures("vortex")
PLAIN = ">one first record\nACGTAC\nGGN\n>two\nTTTT\n"
SAVED_AS = {
    "plain": PLAIN.encode(),
    "lower case": PLAIN.lower().encode(),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + PLAIN.replace("\n", " \n\n")).encode(),
    "no last newline": PLAIN.strip().encode(),
    "comment": ("; made up\n" + PLAIN).encode(),
    "BOM": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),  # test ids must not depend on the clock
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_fasta_forms(tmp_path, form):
    (tmp_path / "in.fa").write_bytes(SAVED_AS[form])
    assert fasta.read(tmp_path / "in.fa") == [("one", "ACGTACGGN"), ("two", "TTTT")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not FASTA"),
        (b"ACGT\n>late\nACGT\n", "is not FASTA"),
        (b">protein\nMKLV\n", "protein has 'L' at position 3"),
        (SAVED_AS["gzip"][:-9], "damaged gzip"),
    ],
)
def test_bad_fasta(tmp_path, content, message):
    (tmp_path / "in.fa").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        fasta.read(tmp_path / "in.fa")


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    import score_genome

    (tmp_path / "in.fa").write_text(">a\n" + "".join("ACGT"[i] for i in torch.randint(4, (300,))) + "\n>b\nA\n")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*options):
        arguments = ["score_genome.py", tmp_path / "in.fa", "--json", tmp_path / "out.json", *options]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        score_genome.main()
        return capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())["records"]

    return run


def test_scores_with_random_weights(score):
    output, (record,) = score("--check")
    assert "seeded random weights (tiny)" in output
    assert "too short to score" in output
    assert record["ridgeline"]["log_likelihood"] == pytest.approx(record["vortex"]["log_likelihood"], rel=1e-3)
    assert 0 < record["ridgeline"]["error_against_fp32"] < 2 * record["vortex"]["error_against_fp32"]
    assert [(r["name"], r["bases"]) for r in score("--lengths", 10, 400)[1]] == [("joined", 10), ("repeated", 400)]


def test_a_checkpoint_is_found_and_used(score, tmp_path, monkeypatch):
    config = evo2_model.settings("tiny")
    with evo2_model.vortex_on(torch.device("cpu")):
        weights = evo2_model.random(config).state_dict()
    weights["norm.scale"].zero_()  # every logit is 0, so each of the 299 predictions is uniform
    torch.save(weights, tmp_path / "evo2_7b.pt")
    (tmp_path / "tiny.yml").write_text(yaml.safe_dump(config))
    given = score("--checkpoint", tmp_path / "evo2_7b.pt", "--config", tmp_path / "tiny.yml")
    monkeypatch.setitem(evo2_model.SIZES, "7b", evo2_model.SIZES["tiny"])
    for output, (record,) in (given, score()):
        assert "the checkpoint evo2_7b.pt" in output
        assert record["ridgeline"]["log_likelihood"] == pytest.approx(-299 * torch.tensor(512.0).log().item())


def test_the_7b_layers():
    config = evo2_model.settings("7b")
    assert config["attn_layer_idxs"] == [3, 10, 17, 24, 31]
    assert config["hcl_layer_idxs"] == [2, 6, 9, 13, 16, 20, 23, 27, 30]


def test_the_genome_is_never_overwritten(score, tmp_path, capsys):
    before = (tmp_path / "in.fa").read_bytes()
    (tmp_path / "link").hardlink_to(tmp_path / "in.fa")
    for name in ("in.fa", "link"):
        with pytest.raises(SystemExit, match="2"):
            score("--json", tmp_path / name)
        assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "in.fa").read_bytes() == before
