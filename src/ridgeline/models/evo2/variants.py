"""The effects of variants. A site's alleles share one reference window, and the state up to the site."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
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


def _continue(model: Network, cache: Evo2Cache, sequence: bytes, size: int) -> Tensor:
    """Return the total log-likelihood of all but the first base. The cache receives all but the last."""
    given, total = tokens.as_tensor(sequence, model.device)[None], torch.zeros((), device=model.device)
    for part in passes.chunks(len(sequence) - 1, size):
        logits = Network.forward(model, given[:, part], cache=cache)  # a subclass's may return more, as compat's does
        total += log_probs_of(logits, given[:, 1:][:, part]).sum()
    return total


def _means(model: Network, prefix: bytes, suffixes: Iterable[bytes], size: int) -> dict[bytes, tuple[Tensor, Tensor]]:
    """Return each window's mean log-likelihood, as the prefix's share and the suffix's."""
    cache, found = Evo2Cache(), {}
    shared = _continue(model, cache, prefix, size) if prefix else torch.zeros((), device=model.device)
    for suffix in suffixes:
        if (terms := len(prefix) + len(suffix) - 1) == 0:
            raise ValueError("a variant's window has one base, expected two or more")
        found[suffix] = shared / terms, _continue(model, cache.fork(), prefix[-1:] + suffix, size) / terms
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
