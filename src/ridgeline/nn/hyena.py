"""The Hyena block as a module."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ridgeline.ops.hyena import checks
from ridgeline.ops.hyena.calls import BlockCall, empty_state
from ridgeline.ops.hyena.operations import BLOCK
from ridgeline.runtime.checks import as_mask, integer, pair
from ridgeline.runtime.dispatch import autocast

_PARAMETERS = ("short_weight", "short_bias", "taps", "residues", "log_poles", "skip")
_SLOWEST_RATE, _FASTEST_RATE = 1e-4, 1.0  # of the initial poles, in 1 / steps


def _run(call: BlockCall) -> list[Tensor]:
    return BLOCK(call, checks.block_sequence)


class HyenaState(NamedTuple):
    """What a `HyenaMixer` remembers, oldest step first.

    Attributes:
        short: `(sequences, 3 * channels, short_taps - 1)`.
        inner: `(sequences, channels, taps - 1)`, or `(sequences, channels, modes)` in float32.
    """

    short: Tensor
    inner: Tensor


class HyenaMixer(nn.Module):
    """The Hyena block between its input and output projections, in one kernel.

    A short causal filter runs over the (batch, length, 3 * channels) projection. Its result is split into the
    streams x2, x1 and v, which go through `hyena_fir` (give `taps`) or `hyena_modal` (give `modes`).

    Args:
        channels: Width of the output.
        taps: Length of a finite inner filter.
        modes: Number of modes of a modal inner filter.
        groups: Number of distinct inner filters; by default one for each channel.
        short_taps: Length of the short filter.
        short_bias: Whether the short filter has a bias.
        skip: Whether the inner filter has a skip term.
        interleaved: Columns 3c, 3c + 1 and 3c + 2 are the streams of channel c, as in Evo 2. Otherwise each
            stream is a third of the columns.

    Attributes:
        short_weight: (3 * channels, short_taps), last tap current, as in `torch.nn.Conv1d`.
        short_bias: (3 * channels,) or None.
        taps: (groups, taps), lag 0 first, or None.
        residues: (groups, modes) or None. It is made in float32 when `dtype` has 16 bits.
        log_poles: Likewise.
        skip: (channels,) or None.
    """

    short_weight: nn.Parameter
    short_bias: nn.Parameter | None
    taps: nn.Parameter | None
    residues: nn.Parameter | None
    log_poles: nn.Parameter | None
    skip: nn.Parameter | None

    def __init__(
        self,
        channels: int,
        *,
        taps: int | None = None,
        modes: int | None = None,
        groups: int | None = None,
        short_taps: int = 3,
        short_bias: bool = False,
        skip: bool = True,
        interleaved: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if (taps is None) == (modes is None):
            raise ValueError(f"give either taps or modes, got taps={taps} and modes={modes}")
        groups = channels if groups is None else groups
        sizes = {"channels": channels, "taps": taps, "modes": modes, "groups": groups, "short_taps": short_taps}
        for name, size in sizes.items():
            if size is not None:
                integer(name, size, least=1)
        if channels % groups:
            raise ValueError(f"groups is {groups}, expected a divisor of the {channels} channels")
        self.channels, self.groups, self.interleaved = channels, groups, bool(interleaved)

        wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        for name, shape, kind in (
            ("short_weight", (3 * channels, short_taps), dtype),
            ("short_bias", (3 * channels,) if short_bias else None, dtype),
            ("taps", (groups, taps) if taps else None, dtype),
            ("residues", (groups, modes) if modes else None, wide),
            ("log_poles", (groups, modes) if modes else None, wide),
            ("skip", (channels,) if skip else None, dtype),
        ):
            value = None if shape is None else nn.Parameter(torch.empty(shape, device=device, dtype=kind))
            self.register_parameter(name, value)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw filters that roughly keep the variance of white noise, with stable, log-uniform poles."""
        for weight in (self.short_weight, self.taps):
            if weight is not None:
                weight.normal_(std=weight.shape[1] ** -0.5)
        if self.residues is not None and self.log_poles is not None:
            self.log_poles.uniform_(math.log(_SLOWEST_RATE), math.log(_FASTEST_RATE)).exp_().neg_()
            self.residues.normal_().mul_((-torch.expm1(2 * self.log_poles) / self.residues.shape[1]).sqrt())
        if self.short_bias is not None:
            self.short_bias.zero_()
        if self.skip is not None:
            self.skip.fill_(1)

    def forward(
        self,
        z: Tensor,
        *,
        initial_state: tuple[Tensor, Tensor] | None = None,
        return_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        padding_mask: Tensor | None = None,
    ) -> Any:
        """Map (batch, length, 3 * channels) to (batch, length, channels), or to that and a `HyenaState`.

        Where `padding_mask` (batch, length) is zero, the input is ignored and the output is zero.
        """
        return self._mix(_run, z, initial_state, return_final_state, cu_seqlens, padding_mask)

    def _mix(
        self,
        run: Callable[[BlockCall], list[Tensor]],
        z: Tensor,
        initial_state: tuple[Tensor, Tensor] | None = None,
        return_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        padding_mask: Tensor | None = None,
    ) -> Any:
        states = (None, None) if initial_state is None else pair("initial_state", initial_state, HyenaState)
        options = (bool(return_final_state), cu_seqlens, as_mask(padding_mask))
        y, *final = run(self._call(z, *states, *options))
        return (y, HyenaState(*final)) if return_final_state else y

    def step(self, z: Tensor, state: tuple[Tensor, Tensor]) -> Tensor:
        """Map one (batch, 3 * channels) token to (batch, channels) in one launch, updating `state` in place."""
        call = self._call(z, *pair("state", state, HyenaState), True)
        return BLOCK(call, checks.block_step, ("short_state", "state"))[0]

    def zero_state(self, batch: int) -> HyenaState:
        """Return the state before the first token."""
        short = self.short_weight
        call, batch = self._call(short), integer("batch", batch, least=0)
        return HyenaState(
            empty_state(short, batch, 3 * self.channels, short, None).zero_(),
            empty_state(short, batch, self.channels, call.weights, call.log_poles).zero_(),
        )

    def _call(self, z: Tensor, *rest: Any) -> BlockCall:
        # A module's attribute lookup is slow. Parametrisations take their tensors out of this dictionary.
        own = self._parameters
        values: list[Any] = [own[name] if name in own else getattr(self, name) for name in _PARAMETERS]
        short, short_bias, taps, residues, log_poles, skip = values
        weights = residues if taps is None else taps
        return BlockCall(
            autocast(z), short, short_bias, weights, log_poles, skip, self.channels, self.interleaved, *rest
        )

    def extra_repr(self) -> str:
        size = f"{'modes' if self.taps is None else 'taps'}={self._call(self.short_weight).weights.shape[1]}"
        return f"{self.channels}, {size}, groups={self.groups}, short_taps={self.short_weight.shape[1]}"
