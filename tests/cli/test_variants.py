"""ridgeline variants, against whole windows in the float64 model."""

from pathlib import Path

from tests.cli.evo2 import STORED, near, table, write_fasta
from tests.models import arc

WINDOW = 40
GENOME = {"1": arc.dna(120), "unused": "ACGT", "chrM": arc.dna(30), "chr2": "AACC", "2": "GGTT", "dot": "A"}


def effect(contig, pos, ref, alt):
    before, after = contig[: pos - 1][-WINDOW // 2 :], contig[pos - 1 :][: WINDOW // 2]
    changed, usual = (arc.log_probs(STORED, before + end).mean() for end in (alt + after[len(ref) :], after))
    return float(changed - usual)


def run(command, rows):
    write_fasta({name: bases.lower() for name, bases in GENOME.items()})
    Path("calls.tsv").write_text(
        "".join("\t".join(map(str, row)) + "\n" for row in [("chr", "pos", "ref", "alt"), *rows])
    )
    output = command(f"variants in.fa calls.tsv --window {WINDOW} --chunk-size 16")
    return table(output.out)[1], output.err


def test_rows_keep_their_order_and_find_their_contigs(command):
    edits = [
        ("MT", "chrM", 30, 1, "N"),
        ("chr1", "1", 60, 1, "A,C,GATTACA"),
        ("2", "2", 2, 1, "A"),
        ("CHR1", "1", 1, 3, "T"),
        ("chr2", "chr2", 2, 1, "T"),
        ("1", "1", 60, 5, "G"),
    ]
    calls = [(name, own, pos, GENOME[own][pos - 1 :][:count], alts) for name, own, pos, count, alts in edits]
    rows, _ = run(command, [(name, pos, ref, alts) for name, _, pos, ref, alts in calls])
    alleles = [(name, own, pos, ref, alt) for name, own, pos, ref, alts in calls for alt in alts.split(",")]
    assert [(row["chrom"], int(row["pos"]), row["ref"], row["alt"], row["note"]) for row in rows] == [
        (name, pos, ref, alt, "") for name, _, pos, ref, alt in alleles
    ]
    assert [float(row["delta"]) for row in rows] == near([effect(GENOME[own], *rest) for _, own, *rest in alleles])


def test_what_cannot_be_scored_keeps_its_row(command):
    notes = {
        ("2", 1, "A", "C"): "wrong REF: the genome has G",
        ("2", 4, "TT", "T"): "beyond the end of the contig, which has 4 bases",
        ("2", 1, "G", "<DEL>"): "symbolic",
        ("3", 1, "A", "C"): "no contig",
        ("Chr2", 1, "A", "C"): "several contigs",
        ("2", 1, "G", "G" * 21): "widen --window",
        ("2", 1, "GGTT", "G"): "too short",
        ("dot", 1, "A", "AT"): "too short",
        ("=2", "x", "G", "C"): "POS is not",
    }
    (*rows, last), messages = run(command, [*notes, ("2", 3, "u", "a")])
    for row, note in zip(rows, notes.values(), strict=True):
        assert row["delta"] == "" and note in row["note"]
    assert rows[-1]["chrom"] == "'=2" and float(last["delta"]) == near(effect("GGTT", 3, "T", "A"))
    assert "9 of 10 alleles cannot be scored; the first is 2:1, wrong REF" in messages and "U is read as T" in messages


def test_no_variants_and_a_window_beyond_the_context(command):
    assert run(command, [])[0] == []
    assert "window is 8,192, and the model was trained on 200" in command.refusal("variants in.fa calls.tsv")
    assert "would overwrite" in command.refusal("variants in.fa calls.tsv -o calls.tsv")
