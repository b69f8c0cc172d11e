"""ridgeline generate."""

import json
import shutil
from pathlib import Path

import pytest
from Bio import SeqIO

from tests.cli.evo2 import STORED, near, write_fasta
from tests.common import DATA
from tests.models import arc

TAG = "|D__BACTERIA;S__Escherichia coli|"


def records(name="out.fa"):
    found = SeqIO.parse(name, "fasta")
    return {each.id: (str(each.seq), json.loads(each.description.split(" ", 1)[1])) for each in found}


def test_prompts_tags_and_means(command):
    write_fasta({"a first": "acg\nuu", "b": f"{TAG}ac\nGT", "c": TAG, "d": f"{TAG}\nAC"})
    assert "4 sequences of 70 bases" in command("generate in.fa --length 70 -o out.fa").err
    prompts, found = {"a": "ACGTT", "b": f"{TAG}ACGT", "c": TAG, "d": f"{TAG}AC"}, records()
    assert list(found) == list(prompts)
    for name, (new, facts) in found.items():
        assert len(new) == 70 and set(new) <= set("ACGT")
        assert facts["mean"] == near(arc.log_probs(STORED, prompts[name] + new)[-70:].mean())
    assert command("generate in.fa --length 70").out == Path("out.fa").read_text()
    command("generate in.fa --length 70 --with-prompt -o whole.fa")
    assert records("whole.fa")["b"] == ("ACGT" + found["b"][0], found["b"][1] | {"prompt_bases": 4})
    assert "scored 4 of 4" in command("score whole.fa").err


def test_samples_differ_across_batches_and_seeds(command):
    write_fasta({"a": "ACGT"})
    drawn = []
    for seed in (0, 1):
        command(f"generate in.fa --length 30 --samples 5 --temperature 99 --seed {seed} --chunk-size 20 -o out.fa")
        assert list(records()) == [f"a.{i}" for i in range(1, 6)]
        drawn += [new for new, _ in records().values()]
    assert len(set(drawn)) == 10


@pytest.mark.parametrize("option", ["--top-k 1", "--temperature 0", "--top-p 0.01", "--alphabet N"])
def test_each_option_is_honoured(command, option):
    write_fasta({"a": "ACGT"})
    command(f"generate in.fa --length 20 --samples 3 --temperature 99 {option} -o out.fa")
    assert len({new for new, _ in records().values()}) == 1


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", "", "a is empty"),
        ("|D__BACTERIA;\nP__X|AC", "", "end with | on its first line"),
        (f"AC{TAG}", "", "'|' at position 3"),
        (f"AC\n{TAG}", "", "'|' at position 3"),
        ("ACGT", "--length 197", "a has 4 bases, and with 197 new ones that is more than the 200"),
        ("ACGT", "--length 0", "--length"),
        ("ACGT", "--samples 0", "--samples"),
        ("ACGT", "--top-p 2", "top_p"),
        ("ACGT", "--alphabet A>", "--alphabet"),
        ("ACGT", "-o in.fa", "overwrite"),
    ],
)
def test_refusals(command, prompt, options, words):
    write_fasta({"a": prompt})
    assert words in command.refusal(f"generate in.fa --length 5 -o out.fa {options}")


def test_only_prompts_may_have_tags(command):
    write_fasta({"a": f"{TAG}ACGT"})
    assert "'|' at position 1" in command.refusal("score in.fa")


@pytest.mark.parametrize("real_device", ["portable"], indirect=True)
def test_the_frozen_file_of_format_1(command):
    shutil.copytree(DATA / "evo2-format-1", "model")
    command.options = ["--model", "model", "--device", "cpu"]
    command(f"generate {DATA}/evo2-jobs-format-1/in.fa --length 9 --top-k 1 -o out.fa")
    now, then = records(), records(DATA / "evo2-jobs-format-1" / "generated.fa")
    assert list(now) == list(then)
    for (new, facts), (old, old_facts) in zip(now.values(), then.values(), strict=True):
        assert new == old and facts == facts | old_facts | {"mean": near(old_facts["mean"])}
