"""The Mamba mixer as a module."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ridgeline.nn.recomputing import recomputed
from ridgeline.ops.mamba import api
from ridgeline.runtime import checks
from ridgeline.runtime.layouts import working_dtype

_WIDTH_PER_RANK = 16  # of the default step projection


class MambaState(NamedTuple):
    """What a `MambaMixer` remembers, or in other shapes a `Mamba2Mixer`.

    Attributes:
        conv: `(sequences, d_inner, d_conv - 1)`, oldest step first.
        scan: `(sequences, d_inner, d_state)` in float32.
    """

    conv: Tensor
    scan: Tensor


class StepProjection(nn.Linear):
    """A mixer's `dt_proj`, whose bias holds the initial steps.

    With PyTorch's own `reset_parameters`, resetting this layer after its mixer would overwrite them.
    """

    dt_range: tuple[float, float] | None = None  # unset while `nn.Linear` is being made

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.dt_range is not None:
            draw_steps(self.bias, *self.dt_range)


@torch.no_grad()
def draw_steps(bias: Tensor, dt_min: float, dt_max: float) -> None:
    steps = torch.empty_like(bias, dtype=working_dtype(bias)).uniform_(math.log(dt_min), math.log(dt_max)).exp()
    bias.copy_(steps + (-(-steps).expm1()).log())  # the inverse of softplus


def check_steps(dt_min: float, dt_max: float) -> None:
    if not 0 < dt_min <= dt_max:
        raise ValueError(f"dt_min is {dt_min} and dt_max is {dt_max}, expected 0 < dt_min <= dt_max")


def check_input(mixer: Any, hidden_states: Tensor, *axes: str) -> None:
    checks.leader("hidden_states", hidden_states, *axes, "d_model")
    if hidden_states.shape[-1] != mixer.d_model:
        raise ValueError(f"hidden_states has {hidden_states.shape[-1]} columns, expected d_model = {mixer.d_model}")


def check_scan_state(scan: Tensor, x: Tensor, **sizes: int) -> None:
    """A step does this first, so that a bad scan state does not leave the other one a token ahead."""
    name = "the scan state"
    checks.optional(name, checks.writable(name, scan), x, (len(x), *sizes.values()), f"(batch, {', '.join(sizes)})")
    checks.working_precision(name, scan, x)


def masked(x: Tensor, padding_mask: Tensor | None) -> Tensor:
    return x if padding_mask is None else x.masked_fill(padding_mask[..., None] == 0, 0)


def conv_filter(mixer: Any) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias of a mixer with the usual submodules."""
    conv = mixer.conv1d
    return conv.weight.squeeze(1), conv.bias


def scan_arguments(
    mixer: Any, x: Tensor, z: Tensor, norms: Sequence[Any] = (), is_step: bool = False
) -> tuple[Any, ...]:
    """Return the positional arguments of `selective_scan`, or of its step, for a mixer with the usual submodules.

    Args:
        x, z: (batch, length, d_inner). Submodules see three axes in a step too, as their hooks expect.
        norms: Modules for the low-rank step, B and C.
    """
    A_log, dt_proj = mixer.A_log, mixer.dt_proj
    projected, states = mixer.x_proj(x), A_log.shape[1]
    parts = projected.split([projected.shape[-1] - 2 * states, states, states], -1)
    dt, B, C = [norm(part) for norm, part in zip(norms, parts, strict=True)] if norms else parts
    if type(dt_proj) in (nn.Linear, StepProjection):  # the kernel adds the bias, in float32
        delta, bias = linear(dt, dt_proj.weight), dt_proj.bias
    else:  # adapted or quantised
        delta, bias = dt_proj(dt), None
    x, delta, B, C, z = [each[:, 0] if is_step else each.mT for each in (x, delta, B, C, z)]
    return x, delta, -A_log.to(working_dtype(A_log)).exp(), B, C, mixer.D, z, bias, True


class MambaMixer(nn.Module):
    """Mamba's mixer, from the input projection to the output projection.

    It loads the `state_dict` of `mamba_ssm.Mamba` and of transformers' `MambaMixer`.

    Args:
        d_model: Width of the input and the output.
        d_state: States of each channel.
        d_conv: Taps of the convolution.
        expand: The inner width, `d_inner`, over `d_model`.
        dt_rank: Rank of the step's projection; "auto" is `ceil(d_model / 16)`.
        dt_min: The smallest initial step size.
        dt_max: The largest.
        conv_bias: Whether the convolution has a bias.
        bias: Whether the input and output projections have one.

    Attributes:
        A_log: (d_inner, d_state). It is made in float32 when `dtype` has 16 bits.
        D: (d_inner,), likewise.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        *,
        conv_bias: bool = True,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = checks.integer("d_model", d_model, least=1)
        self.d_state = checks.integer("d_state", d_state, least=1)
        self.d_conv = checks.integer("d_conv", d_conv, least=1)
        self.d_inner = inner = checks.integer("expand * d_model", int(expand * d_model), least=1)
        rank = math.ceil(d_model / _WIDTH_PER_RANK) if dt_rank == "auto" else dt_rank
        self.dt_rank = checks.integer("dt_rank", rank, least=1)
        check_steps(dt_min, dt_max)
        self.dt_min, self.dt_max = dt_min, dt_max

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        self.A_log = nn.Parameter(torch.empty(inner, d_state, device=device, dtype=wide))
        self.D = nn.Parameter(torch.empty(inner, device=device, dtype=wide))
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **place)
        self.conv1d = nn.Conv1d(inner, inner, d_conv, padding=d_conv - 1, groups=inner, bias=conv_bias, **place)
        self.x_proj = nn.Linear(inner, self.dt_rank + 2 * d_state, False, **place)
        self.dt_proj = StepProjection(self.dt_rank, inner, **place)
        self.dt_proj.dt_range = (dt_min, dt_max)
        self.out_proj = nn.Linear(inner, d_model, bias, **place)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set Mamba's own start: A = -1, -2, ..., D = 1 and log-uniform steps. The other layers keep PyTorch's."""
        # Made from a parameter, so that it is sharded alike.
        ones = torch.ones_like(self.D, dtype=working_dtype(self.A_log))
        self.A_log.copy_(torch.stack([ones + state for state in range(self.A_log.shape[1])], 1).log())
        self.D.fill_(1)
        draw_steps(self.dt_proj.bias, self.dt_min, self.dt_max)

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
        return self._mix(
            api, {"cu_seqlens": cu_seqlens}, hidden_states, initial_state, return_final_state, padding_mask
        )

    def _mix(
        self,
        functions: Any,
        keywords: dict[str, Any],
        hidden_states: Tensor,
        initial_state: tuple[Tensor, Tensor] | None = None,
        return_final_state: bool = False,
        padding_mask: Tensor | None = None,
    ) -> Any:
        """`functions` holds the convolution and the scan, which both get `keywords`."""
        check_input(self, hidden_states, "batch", "length")
        conv: Any
        conv, scan = (None, None) if initial_state is None else checks.pair("initial_state", initial_state, MambaState)
        checks.padding_mask(padding_mask, hidden_states, *hidden_states.shape[:2])

        options: dict[str, Any] = {"return_final_state": return_final_state, **keywords}

        def run(mixer: Any, projected: Tensor) -> Any:
            x, z = projected.chunk(2, -1)
            x = masked(x, padding_mask).mT
            x = functions.causal_conv1d(x, *conv_filter(mixer), "silu", initial_state=conv, **options)
            x, history = x if return_final_state else (x, conv)
            arguments = scan_arguments(mixer, masked(x.mT, padding_mask), z)
            y = functions.selective_scan(*arguments, initial_state=scan, **options)
            return (mixer.out_proj(y[0].mT), MambaState(history, y[1])) if return_final_state else mixer.out_proj(y.mT)

        projected = self.in_proj(masked(hidden_states, padding_mask))
        is_alone = functions is api and initial_state is None
        return recomputed(run, self, projected) if is_alone else run(self, projected)

    def step(self, hidden_states: Tensor, state: tuple[Tensor, Tensor]) -> Tensor:
        """Map one (batch, d_model) token to the same shape, updating `state` in place."""
        check_input(self, hidden_states, "batch")
        conv, scan = checks.pair("state", state, MambaState)
        x, z = self.in_proj(hidden_states[:, None]).chunk(2, -1)
        check_scan_state(scan, x, d_inner=self.d_inner, d_state=self.d_state)
        x = api.causal_conv1d_step(x[:, 0], *conv_filter(self), "silu", state=conv)
        y = api.selective_scan_step(*scan_arguments(self, x[:, None], z, is_step=True), state=scan)
        return self.out_proj(y[:, None])[:, 0]

    def zero_state(self, batch: int) -> MambaState:
        """Return the state before the first token."""
        weight, rows = self.conv1d.weight, (checks.integer("batch", batch, least=0), self.d_inner)
        scan = weight.new_zeros((*rows, self.d_state), dtype=working_dtype(weight))
        return MambaState(weight.new_zeros((*rows, self.d_conv - 1)), scan)
