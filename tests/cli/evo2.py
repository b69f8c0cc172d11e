"""Run Evo 2's commands on a tiny checkpoint in Arc's layout, in a folder of their own."""

import csv
import json
from pathlib import Path

import pytest
import torch
import yaml

from ridgeline import cli
from tests.models import arc

CONTEXT = 200
STORED = arc.checkpoint()


class Commands:
    def __init__(self, device, capsys):
        self.options = ["--model", "small.pt", "--config", "small.yml", "--device", str(device), "--dtype", "float32"]
        self.capsys = capsys
        torch.save(STORED, "small.pt")
        Path("small.yml").write_text(yaml.safe_dump(arc.keys(max_seqlen=CONTEXT)))

    def arguments(self, line):
        command, *rest = line.split()
        return [command, *self.options, *rest]

    def __call__(self, line, status=0):
        assert cli.main(self.arguments(line)) == status
        return self.capsys.readouterr()

    def refusal(self, line):
        """Return the message. No file may have appeared or changed."""
        before = {path: path.read_bytes() for path in Path().iterdir()}
        with pytest.raises(SystemExit, match="2"):
            self(line)
        assert {path: path.read_bytes() for path in Path().iterdir()} == before
        return self.capsys.readouterr().err


def write_fasta(records, name="in.fa"):
    Path(name).write_text("".join(f">{title}\n{bases}\n" for title, bases in records.items()))


def table(text, separator="\t"):
    comment, *lines = text.splitlines()
    return json.loads(comment.removeprefix("# ")), list(csv.DictReader(lines, delimiter=separator))


def near(expected):
    return pytest.approx(torch.as_tensor(expected).tolist(), rel=1e-4, abs=1e-4)
