"""FASTA, however it was saved."""

import gzip
import os

import pytest

from ridgeline.io import sequences

PLAIN = ">one first record\nACGTAC\nGGN\n>two\nTTTT\n"
FIRST, SECOND = PLAIN[: PLAIN.index(">two")], PLAIN[PLAIN.index(">two") :]
SAVED_AS = {
    "plain": PLAIN.encode(),
    "lower case": PLAIN.lower().encode(),
    "RNA": PLAIN.replace("T", "u").encode(),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + PLAIN.replace("\n", " \n\n")).encode(),
    "in groups": PLAIN.replace("ACG", "A CG\t").encode(),
    "no last newline": PLAIN.strip().encode(),
    "comment": ("; made up\n" + PLAIN).encode(),
    "Latin-1 in a title": PLAIN.replace("first", "f\xefrst").encode("latin1"),
    "joined, each with a BOM": FIRST.encode("utf-8-sig") + SECOND.encode("utf-8-sig"),
    "gzip": gzip.compress(PLAIN.encode()),
    "gzip in blocks": gzip.compress(PLAIN[:22].encode()) + gzip.compress(PLAIN[22:].encode()),
}
BAD = {
    "is not FASTA": b"ACGT\n>late\nACGT\n",
    "does not start with": b"",
    "protein has 'L' at position 3": b">protein\nMKLV\n",
    "gapped has '-' at position 5": b">gapped\nAC\nGT-\n",
    "record-2 has '\xe9' at position 2": ">a\nA\n>\nA\xe9\n".encode(),
    "truncated or damaged gzip": SAVED_AS["gzip"][:-9],
    "binary or UTF-16": PLAIN.encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_forms(tmp_path, form):
    (tmp_path / "plain").write_text(PLAIN)
    (path := tmp_path / "in.fa").write_bytes(SAVED_AS[form])
    fasta = sequences.Fasta(path)
    assert [record[:2] for record in fasta] == [("one", b"ACGTACGGN"), ("two", b"TTTT")]
    assert fasta.digest() == sequences.Fasta(tmp_path / "plain").digest()
    assert fasta.notices == ([f"{path} holds RNA; each U is read as T"] if form == "RNA" else [])


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file(tmp_path, message):
    (path := tmp_path / "in.fa").write_bytes(BAD[message])
    with pytest.raises(ValueError, match=message):
        sequences.Fasta(path)


@pytest.mark.parametrize("later", [FIRST, PLAIN + ">three\nA\n", PLAIN.replace("TTTT", "TTTA")])
def test_a_file_that_changes_between_its_readings(tmp_path, later):
    (path := tmp_path / "in.fa").write_text(PLAIN)
    fasta = sequences.Fasta(path)
    path.write_text(later)
    assert sequences.Fasta(path).digest() != fasta.digest()
    with pytest.raises(ValueError, match="has changed"):
        list(fasta)


def test_a_pipe_is_refused_since_it_would_be_empty_the_second_time(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="no regular file"):
        sequences.Fasta(tmp_path / "pipe")


def test_a_record_comes_before_the_rest_is_read(tmp_path):
    (path := tmp_path / "in.fa").write_text(PLAIN + ">protein\nMKLV\n")
    assert next(sequences.read(path)).name == "one"
