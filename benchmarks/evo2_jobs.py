"""Time Evo 2's jobs at the 7B's size with random weights, beside vortex. This needs a GPU and the vortex extra."""

import argparse
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from ridgeline.models import Evo2

WINDOW, BATCH, SITES, ROUNDS = 8192, 8, 2, 3


def seconds(job: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    job()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(name: str, own: Callable[[], object], theirs: Callable[[], object]) -> None:
    """They take turns, since GEMMs slow down as the GPU warms. The first round compiles."""
    rounds = [(seconds(own), seconds(theirs)) for _ in range(1 + ROUNDS)][1:]
    fast, slow = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {fast:.3f} s, vortex {slow:.3f} s, {slow / fast:.2f}x")


def beside_vortex(model: Evo2, genome: str) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import evo2_model

    vortex = evo2_model.random(evo2_model.settings("7b"))

    @torch.inference_mode()
    def score(sequences: list[str]) -> torch.Tensor:
        tokens = torch.tensor([list(sequence.encode()) for sequence in sequences], device="cuda")
        return vortex(tokens)[0].log_softmax(-1)[:, :-1].gather(2, tokens[:, 1:, None]).float().mean((1, 2))

    batch = [genome[i * WINDOW :][:WINDOW] for i in range(BATCH)]
    compare(f"Scoring {BATCH} x {WINDOW:,}", lambda: model.score(batch), lambda: score(batch))

    # As in Arc's notebook: a whole window for each site's reference, and one for each of its alleles.
    sites, half = range(WINDOW, WINDOW + SITES), WINDOW // 2
    variants = [(site + 1, genome[site], alt) for site in sites for alt in "ACGT" if alt != genome[site]]
    windows = [genome[site - half : site] + base + genome[site + 1 : site + half] for site in sites for base in "ACGT"]
    compare(f"Three alleles at {SITES} sites", lambda: model.score_variants(genome, variants), lambda: score(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="*", default=[2**18, 2**20], help="of single sequences")
    lengths = parser.parse_args().lengths
    genome = "".join(random.Random(0).choices("ACGT", k=max([BATCH * WINDOW, *lengths])))
    model = Evo2.random("7b")
    print(torch.cuda.get_device_name())
    beside_vortex(model, genome)
    gc.collect()
    torch.cuda.empty_cache()
    for length in lengths:
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        score = model.score([genome[:length]]).item()
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(f"{length:,} bases: {time.perf_counter() - start:.1f} s, {peak:.1f} GiB, a score of {score:.4f}")


if __name__ == "__main__":
    main()
