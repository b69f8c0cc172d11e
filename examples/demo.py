"""Ridgeline's main job on a CPU, offline, with the toy Evo 2 that comes with it.

python examples/demo.py [FOLDER]
"""

from __future__ import annotations

import argparse
import csv
import random
import shlex
from collections.abc import Sequence
from pathlib import Path

from ridgeline import cli

HERE = Path(__file__).parent
_PROMPT_BASES, _NEW_BASES, _SHOWN_VARIANTS = 500, 60, 5


def run(*arguments: object) -> None:
    words = [*map(str, arguments), "--model", "toy", "--device", "cpu"]
    print(f"\n$ ridgeline {shlex.join(words)}", flush=True)
    if status := cli.main(words):
        raise SystemExit(status)


def rows_of(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()[1:], delimiter="\t"))


def bases_of(path: Path) -> str:
    return "".join(path.read_text().splitlines()[1:])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path("build/demo"), help="for the results (%(default)s)"
    )
    (out := parser.parse_args(argv).folder).mkdir(parents=True, exist_ok=True)
    print("This model is a toy. It has learnt 16 close relatives of phiX174, and nothing else of biology.")

    genome = bases_of(HERE / "phix174.fna")
    shuffled = "".join(random.Random(0).sample(genome, len(genome)))
    (out / "genomes.fa").write_text(f">phiX174\n{genome}\n>shuffled\n{shuffled}\n")
    run(
        "score",
        out / "genomes.fa",
        "-o",
        out / "scores.tsv",
        "--track",
        out / "track.bedgraph",
        "--plot",
        out / "track.png",
    )
    for row in rows_of(out / "scores.tsv"):
        print(f"  {row['name']:<9} {float(row['mean']):7.3f} nats a base")
    print(f"  The likelihood along each is drawn in {out / 'track.png'}.")

    run("variants", HERE / "phix174.fna", HERE / "phix174.vcf", "--window", 512, "-o", out / "effects.tsv")
    effects = sorted((row for row in rows_of(out / "effects.tsv") if row["delta"]), key=lambda row: float(row["delta"]))
    print("  The least likely first:")
    for row in effects[:_SHOWN_VARIANTS]:
        print(f"  {row['pos']:>5} {row['ref']} > {row['alt']:<5} {float(row['delta']):+.4f}")

    (out / "prompt.fa").write_text(f">start\n{genome[:_PROMPT_BASES]}\n")
    run("generate", out / "prompt.fa", "--length", _NEW_BASES, "--top-k", 1, "-o", out / "new.fa")
    print(f"  generated {bases_of(out / 'new.fa')}\n  phiX174   {genome[_PROMPT_BASES : _PROMPT_BASES + _NEW_BASES]}")


if __name__ == "__main__":
    main()
