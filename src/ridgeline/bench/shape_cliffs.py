"""Look for cliffs: each case differs a little from another, whose time for a byte it should not exceed by much.

Ten times the length counts as a neighbour too, with a tighter limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ridgeline.bench import hadamard, mlp, nvfp4, training
from ridgeline.bench.case import Case, Instance
from ridgeline.bench.training_problems import Setting

_LIMIT, _TENFOLD_LIMIT = 1.5, 1.1
_CHANNELS, _LENGTH = 4096, 16384
_ROUNDS = 5


def _alone(build: Callable[[torch.device], Instance], device: torch.device) -> Instance:
    return replace(build(device), baselines={})


def _beside(label: str, base: Case, others: dict[str, Case]) -> Iterator[Case]:
    facts: dict[str, Any] = {"target": None, "interleaved": False, "rounds": _ROUNDS}
    yield replace(base, name=label, build=partial(_alone, base.build), **facts)
    for change, case in others.items():
        neighbour = {"name": label, "limit": _TENFOLD_LIMIT if change.startswith("ten times") else _LIMIT}
        yield replace(case, name=f"{label}: {change}", build=partial(_alone, case.build), neighbour=neighbour, **facts)


def _sequences(label: str, base: Setting, changes: dict[str, dict[str, Any]], both: Sequence[bool]) -> Iterator[Case]:
    for each in both:
        others = {name: training.plain_case(replace(base, **change), each) for name, change in changes.items()}
        yield from _beside(f"{label}, both passes" if each else label, training.plain_case(base, each), others)


def _usual_changes(base: Setting) -> dict[str, dict[str, Any]]:
    odd = {"channels": base.channels - 1, "channels_per_group": 15}
    changes: dict[str, dict[str, Any]] = {"odd length": {"length": base.length - 1}, "odd width": odd}
    if base.kind != "block":
        changes |= {"channel-last": {"channel_last": True}, "channel-last, odd width": odd | {"channel_last": True}}
    return changes | {
        "fp16": {"dtype": torch.float16},
        "fp32": {"dtype": torch.float32},
        "rows of 256": {"batch": base.length // 256, "length": 256},
        "rows of 255": {"batch": base.length // 256, "length": 255},
        "ten times the length": {"length": 10 * base.length},
    }


def _sequence_cases() -> Iterator[Case]:
    first = Setting("filter", 7, _CHANNELS, _LENGTH, channel_last=False)
    bases = [replace(first, kind=kind, taps=taps) for kind in ("filter", "block") for taps in (7, 128, None)]
    bases += [replace(first, kind="fft_conv", taps=512), replace(first, kind="conv"), replace(first, kind="scan")]
    for base in bases:
        yield from _sequences(base.label, base, _usual_changes(base), (False, True))

    for taps in (17, 33, 65, 129, 257):
        yield from _sequences(f"{taps} taps", replace(first, taps=taps), {"one more": {"taps": taps + 1}}, (False,))
    for kind, unit, sizes in (("filter", "modes", (16, 32)), ("conv", "taps", (4, 8)), ("scan", "states", (16, 64))):
        for size in sizes:
            base = replace(first, kind=kind, taps=None, size=size)
            yield from _sequences(f"{kind} of {size} {unit}", base, {"one more": {"size": size + 1}}, (False,))
    for length in (2048, 4096, _LENGTH):
        base = replace(
            first, kind="fft_conv", taps=None, length=length, batch=1, channels=_CHANNELS * _LENGTH // length
        )
        changes = {"one more step": {"length": length + 1}, "ten times the length": {"length": 10 * length}}
        yield from _sequences(f"fft_conv, full length {length:,}", base, changes, (False,))


def _product_cases() -> Iterator[Case]:
    layer = nvfp4.Setting(14336, 4096)
    for rows in (1, 8, 16, 32, 64, 128, 256):
        others = {"one more": nvfp4.linear_case(layer, rows + 1)}
        if rows in (1, 16):
            others["K = 4,112"] = nvfp4.linear_case(layer._replace(inputs=4112), rows)
            others["N = 14,335"] = nvfp4.linear_case(layer._replace(outputs=14335), rows)
        yield from _beside(f"nvfp4.linear of {rows} rows", nvfp4.linear_case(layer, rows), others)
    for rows in (1, 8, 16, 32, 64, 128, 2048):
        base = mlp.Setting(rows, 4096, 14336)
        others = {"one more": mlp.inference_case(base._replace(rows=rows + 1))}
        if rows in (1, 16, 2048):
            others["odd intermediate"] = mlp.inference_case(base._replace(intermediate=14335))
        yield from _beside(f"MLP of {rows:,} rows", mlp.inference_case(base), others)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if device.type != "cuda" or quick:
        return
    yield from _sequence_cases()
    yield from _product_cases()
    transform = partial(hadamard.size_case, hadamard.Setting(torch.bfloat16, _CHANNELS * _LENGTH), target=None)
    for size, others in ((2, (1,)), (32768, (28672, 40960)), (49152, (57344, 65536))):
        yield from _beside(f"hadamard of {size:,}", transform(size), {f"n = {n:,}": transform(n) for n in others})
