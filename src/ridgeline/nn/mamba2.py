"""The Mamba-2 mixer and its gated norm as modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.nn import layers, mamba2_inner, mamba2_training
from ridgeline.nn.mamba import MambaState, check_input, check_scan_state, check_steps, conv_filter, draw_steps, masked
from ridgeline.nn.mamba2_inner import GatedNorm, Inner
from ridgeline.ops.ssd.checks import limits
from ridgeline.runtime import checks
from ridgeline.runtime.layouts import working_dtype


class GatedRMSNorm(nn.Module):
    """`ridgeline.gated_rms_norm` with a weight of `width` ones. It is called with `x` and `z`."""

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(checks.integer("width", width, least=1), device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def _function(self) -> GatedNorm:
        return GatedNorm(self.weight, self.eps, self.group_size, self.norm_before_gate)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return self._function()(x, z)


class Mamba2Mixer(nn.Module):
    """Mamba-2's mixer, from the input projection to the output projection.

    It loads the `state_dict` of `mamba_ssm.Mamba2` and of transformers' `Mamba2Mixer`. Its state is a `MambaState`
    of `(sequences, d_ssm + 2 * ngroups * d_state, d_conv - 1)` and `(sequences, heads, headdim, d_state)`.

    Args:
        d_model: Width of the input and the output.
        d_state: States of each channel.
        d_conv: Taps of the convolution.
        expand: The inner width, `d_inner`, over `d_model`.
        headdim: Channels of a head.
        ngroups: Groups of heads. Each has its own B and C, and is normalised on its own.
        d_ssm: How much of the inner width is scanned, by default all. The rest is a gated MLP.
        D_has_hdim: `D` has a value for each channel, not for each head.
        rmsnorm: Whether the output is normalised as well as gated.
        norm_before_gate: See `gated_rms_norm`.
        A_init_range: `-A` starts uniform in this.
        dt_min: The smallest initial step size.
        dt_max: The largest.
        dt_limit: The least and the most step size, at any time.
        conv_bias: Whether the convolution has a bias.
        bias: Whether the input and output projections have one.

    Attributes:
        A_log: (heads,). Like `D` and `dt_bias`, it is made in float32 when `dtype` has 16 bits.
    """

    _NORM: type[GatedRMSNorm] = GatedRMSNorm

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        *,
        d_ssm: int | None = None,
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        A_init_range: tuple[float, float] = (1, 16),
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_limit: tuple[float, float] | None = None,
        conv_bias: bool = True,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = checks.integer("d_model", d_model, least=1)
        self.d_state = checks.integer("d_state", d_state, least=1)
        self.d_conv = checks.integer("d_conv", d_conv, least=1)
        self.d_inner = checks.integer("expand * d_model", int(expand * d_model), least=1)
        self.headdim = checks.integer("headdim", headdim, least=1)
        self.ngroups = checks.integer("ngroups", ngroups, least=1)
        self.d_ssm = width = self.d_inner if d_ssm is None else checks.integer("d_ssm", d_ssm, least=1)
        if width > self.d_inner or width % (headdim * ngroups):
            raise ValueError(
                f"the scan's width is {width}, expected a multiple of headdim * ngroups = {headdim * ngroups}, "
                f"and at most expand * d_model = {self.d_inner}"
            )
        if not 0 < A_init_range[0] <= A_init_range[1]:
            raise ValueError(f"A_init_range is {A_init_range}, expected 0 < the least <= the most")
        check_steps(dt_min, dt_max)
        limits(dt_limit)
        self.nheads, self.D_has_hdim, self.rmsnorm = width // headdim, D_has_hdim, rmsnorm
        self.A_init_range, self.dt_min, self.dt_max, self.dt_limit = A_init_range, dt_min, dt_max, dt_limit

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        wide: dict[str, Any] = place | {"dtype": torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)}
        convolved = width + 2 * ngroups * d_state
        self.dt_bias = nn.Parameter(torch.empty(self.nheads, **wide))
        self.A_log = nn.Parameter(torch.empty(self.nheads, **wide))
        self.D = nn.Parameter(torch.empty(width if D_has_hdim else self.nheads, **wide))
        self.in_proj = nn.Linear(d_model, 2 * self.d_inner - width + convolved + self.nheads, bias, **place)
        self.conv1d = nn.Conv1d(
            convolved, convolved, d_conv, padding=d_conv - 1, groups=convolved, bias=conv_bias, **place
        )
        if rmsnorm:
            self.norm = self._NORM(width, group_size=width // ngroups, norm_before_gate=norm_before_gate, **place)
        self.out_proj = nn.Linear(self.d_inner, d_model, bias, **place)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set Mamba-2's own start: uniform A, D = 1 and log-uniform steps. The other layers keep PyTorch's."""
        self.A_log.copy_(
            torch.empty_like(self.A_log, dtype=working_dtype(self.A_log)).uniform_(*self.A_init_range).log()
        )
        self.D.fill_(1)
        draw_steps(self.dt_bias, self.dt_min, self.dt_max)

    def _inner(self) -> Inner:
        norm: Any = self.norm if self.rmsnorm else None
        if type(norm) is self._NORM and not layers.is_hooked(norm):
            norm = norm._function()
        A = -self.A_log.to(working_dtype(self.A_log)).exp()
        D = self.D.view(self.nheads, self.headdim) if self.D_has_hdim else self.D
        return Inner(*conv_filter(self), self.dt_bias, A, D, self.headdim, self.ngroups, self.dt_limit, norm)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        initial_state: tuple[Tensor, Tensor] | None = None,
        return_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        padding_mask: Tensor | None = None,
    ) -> Any:
        """Map (batch, length, d_model) to the same shape, or to that and a `MambaState`.

        Where `padding_mask` (batch, length) is zero the input is ignored, so padding on the left changes nothing.
        """
        if initial_state is not None or return_final_state or padding_mask is not None:
            return self._mix(hidden_states, initial_state, return_final_state, padding_mask, cu_seqlens=cu_seqlens)
        check_input(self, hidden_states, "batch", "length")
        return mamba2_training.output(self._inner(), self.in_proj(hidden_states), self.out_proj, cu_seqlens)

    def _mix(
        self,
        hidden_states: Tensor,
        initial_state: tuple[Tensor, Tensor] | None = None,
        return_final_state: bool = False,
        padding_mask: Tensor | None = None,
        **keywords: Any,
    ) -> Any:
        check_input(self, hidden_states, "batch", "length")
        state = (None, None) if initial_state is None else checks.pair("initial_state", initial_state, MambaState)
        checks.padding_mask(padding_mask, hidden_states, *hidden_states.shape[:2])
        projected = self.in_proj(masked(hidden_states, padding_mask))
        y, final = mamba2_inner.sequence(self._inner(), projected, state, return_final_state, padding_mask, **keywords)
        return (self.out_proj(y), final) if return_final_state else self.out_proj(y)

    def step(self, hidden_states: Tensor, state: tuple[Tensor, Tensor]) -> Tensor:
        """Map one (batch, d_model) token to the same shape, updating `state` in place."""
        check_input(self, hidden_states, "batch")
        conv, scan = checks.pair("state", state, MambaState)
        projected = self.in_proj(hidden_states[:, None])[:, 0]
        check_scan_state(scan, projected, heads=self.nheads, headdim=self.headdim, d_state=self.d_state)
        return self.out_proj(mamba2_inner.step(self._inner(), projected, conv, scan)[:, None])[:, 0]

    def zero_state(self, batch: int) -> MambaState:
        """Return the state before the first token."""
        weight, batch = self.conv1d.weight, checks.integer("batch", batch, least=0)
        scan = weight.new_zeros((batch, self.nheads, self.headdim, self.d_state), dtype=working_dtype(weight))
        return MambaState(weight.new_zeros((batch, len(weight), self.d_conv - 1)), scan)
