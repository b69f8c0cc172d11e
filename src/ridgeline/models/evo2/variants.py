"""The effects of variants. A site's alleles share one reference window, and the state up to the site."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ridgeline.models.evo2 import passes, tokens
from ridgeline.models.evo2.cache import Evo2Cache
from ridgeline.models.evo2.model import Network
from ridgeline.models.evo2.scoring import log_probs_of
from ridgeline.runtime.checks import integer


def _checked(reference: bytes, variant: Any, name: str, reach: int) -> tuple[int, bytes, bytes]:
    """Return the site counted from 0, and both alleles."""
    if not isinstance(variant, (tuple, list)) or len(variant) != 3:
        raise TypeError(f"{name} is {variant!r}, expected (position, ref, alt)")
    site = integer(f"the position of {name}, counted from 1,", variant[0], 1) - 1
    ref, alt = (tokens.encode(f"an allele of {name}", allele, 1) for allele in variant[1:])
    if not (ref + alt).isalpha():
        raise ValueError(f"{name} is {variant!r}, expected alleles of bases, not symbolic ones")
    if site + len(ref) > len(reference):
        raise ValueError(f"{name} ends at {site + len(ref):,}, beyond the reference's {len(reference):,} bases")
    if (found := reference[site : site + len(ref)]) != ref:
        cause = "letter case counts" if found.upper() == ref.upper() else "positions count from 1"
        raise ValueError(
            f"{name} has the ref {ref.decode()}, where the reference has {found.decode('latin1')}; {cause}"
        )
    if max(len(ref), len(alt)) > reach:
        raise ValueError(f"an allele of {name} is longer than the {reach:,} bases that follow a site; widen the window")
    return site, ref, alt


def _continue(model: Network, cache: Evo2Cache, last: Tensor | None, rows: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return each row's total log-likelihood, and the logits after its end. `last` are those before its start."""
    totals = torch.zeros(len(rows), device=rows.device)
    for part in passes.chunks(rows.shape[1], size):
        logits = Network.forward(model, rows[:, part], cache=cache)  # a subclass's may return more, as compat's does
        totals += log_probs_of(logits[:, :-1], rows[:, part][:, 1:]).sum(1)
        if last is not None:
            totals += log_probs_of(last.expand(len(rows), -1), rows[:, part.start])
        last = logits[:, -1]
    return totals, logits[:, -1]


def _means(model: Network, prefix: bytes, suffixes: Iterable[bytes], size: int) -> dict[bytes, tuple[Tensor, Tensor]]:
    """Return each window's mean log-likelihood, as the prefix's share and the suffix's."""
    by_length = defaultdict(list)
    found: dict[bytes, tuple[Tensor, Tensor]] = {}
    for suffix in suffixes:
        by_length[len(suffix)].append(suffix)
    if len(prefix) + min(by_length) == 1:
        raise ValueError("a variant's window has one base, expected two or more")
    # One copy for the site, since each waits for the GPU to run dry.
    given = tokens.as_tensor(b"".join([prefix, *chain(*by_length.values())]), model.device)
    sizes = [length * len(alike) for length, alike in by_length.items()]
    start, *groups = given.split([len(prefix), *sizes])
    cache, shared, last = Evo2Cache(), torch.zeros(1, device=model.device), None
    if prefix:
        shared, last = _continue(model, cache, None, start[None], size)
    for (length, alike), group in zip(by_length.items(), groups, strict=True):
        terms, batches = len(prefix) + length - 1, group.view(-1, length).split(max(size // length, 1))
        totals = torch.cat([_continue(model, cache._branch(len(rows)), last, rows, size)[0] for rows in batches])
        found |= {suffix: (shared[0] / terms, total) for suffix, total in zip(alike, totals / terms, strict=True)}
    return found


def require_window(model: Network, window: int) -> None:
    if integer("window", window, 2) > model.config.context:
        raise ValueError(f"window is {window:,}, and the model was trained on {model.config.context:,}")


def reach_of(window: int) -> int:
    """Return how many of a window's bases lie at its site or after it."""
    return window - window // 2


def score(model: Network, reference: bytes, variants: Iterable[Any], window: int, size: int) -> Tensor:
    require_window(model, window)
    context, reach = model.config.context, reach_of(window)
    checked = [_checked(reference, variant, f"variant {i}", reach) for i, variant in enumerate(variants)]
    sites = defaultdict(list)
    for i, (site, ref, alt) in enumerate(checked):
        sites[site].append((i, ref, alt))
    effects = torch.empty(len(checked), dtype=torch.float32, device=model.device)
    for site, alleles in sites.items():
        prefix, suffix = reference[max(site - window // 2, 0) : site], reference[site : site + reach]
        changed = {i: (alt + suffix[len(ref) :])[: context - len(prefix)] for i, ref, alt in alleles}
        means = _means(model, prefix, dict.fromkeys([suffix, *changed.values()]), size)
        for i, own in changed.items():
            # Share by share, since the prefix's cancels for a substitution and would only cost precision.
            effects[i] = sum(new - old for new, old in zip(means[own], means[suffix], strict=True))
    return effects
