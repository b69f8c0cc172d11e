"""The fused Hyena block as a function, for `nn.HyenaMixer` and the vortex integration."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ridgeline.hyena import checks as hyena_checks
from ridgeline.hyena.operations import BLOCK
from ridgeline.runtime import checks
from ridgeline.runtime.dispatch import autocast


class Weights(NamedTuple):
    short: Tensor  # (3 * channels, K), last tap current
    short_bias: Tensor | None
    inner: Tensor  # taps, or the residues of `log_poles`
    log_poles: Tensor | None
    skip: Tensor | None


class Convention(NamedTuple):
    """How a projection and its filter are laid out. The streams come in the order x2, x1, v."""

    head_size: int  # the streams alternate in runs of this many channels...
    interleaved: bool  # ...after every third column has been gathered
    flipped: bool = False  # x1 comes before x2
    reverse: bool = False  # the inner filter's last tap is the current token
    masks_input: bool = True  # padding is zeroed before the short filter too


def hyena_block(
    z: Tensor,
    weights: Weights,
    convention: Convention,
    short_state: Tensor | None = None,
    state: Tensor | None = None,
    *,
    want_state: bool = False,
    in_place: bool = False,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> list[Tensor]:
    """Return `[y]`, then the two final states if they are wanted and not written in place."""
    z = autocast(z)
    checks.leader("z", z, "batch", "length", "3 * channels")
    batch, length, columns = z.shape
    short, short_bias, inner, log_poles, skip = weights
    checks.parameter("the short filter", short, z)
    if columns != short.shape[0]:
        raise ValueError(f"z has {columns} columns, expected 3 * channels = {short.shape[0]}")
    sequences = checks.sequences(cu_seqlens, z, batch, length)
    checks.optional("the short bias", short_bias, z, (columns,), "(3 * channels,)")
    history = (sequences, columns, short.shape[1] - 1)
    checks.optional("the short state", short_state, z, history, "(sequences, 3 * channels, K - 1)")
    hyena_checks.inner_filter(z, sequences, columns // 3, inner, log_poles, skip, state, "the inner state")
    mask = checks.padding_mask(mask, z, batch, length)

    head_size, interleaved, flipped, reverse, masks_input = convention
    arguments = (z, short, short_bias, inner, log_poles, skip, short_state, state, mask, cu_seqlens)
    options = (bool(want_state or in_place), reverse, head_size, interleaved, flipped, masks_input)
    if not in_place:
        return BLOCK(*arguments, *options)
    short_state = hyena_checks.step_state("the short state", short_state, z, modal=False)
    state = hyena_checks.step_state("the inner state", state, z, modal=log_poles is not None)
    return [BLOCK.update([short_state, state], *arguments, *options)]
