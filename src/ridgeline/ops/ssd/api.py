"""The public functions of Mamba-2 (Dao and Gu, 2024)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from ridgeline.ops.ssd import calls, checks
from ridgeline.ops.ssd.calls import SsdCall, StepCall
from ridgeline.ops.ssd.operations import SSD, STEP
from ridgeline.runtime.checks import alike, require_tensor
from ridgeline.runtime.dispatch import autocast, needs_gradients, unchecked


def _checked(call: SsdCall) -> list[Tensor]:
    return SSD(call, checks.sequence)


def gated(run: Callable[[SsdCall], list[Tensor]], call: SsdCall, z: Tensor | None) -> Any:
    """Return what `ssd` does, given what runs its call."""
    if z is not None:
        alike("z", z := autocast(z), require_tensor("x", call.x))
    y, *final = run(call)
    y = y if z is None else y * silu(z)
    return (y, final[0]) if call.want_state else y


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    dt_limit: tuple[float, float] | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Run Mamba-2's scan. Its gradients, through both states too, are the same on every run.

    Each step of each head is `h = exp(dt * A) * h + dt * outer(x, B)` and `y = (h @ C + D * x) * silu(z)`.

    Args:
        x: `(batch, length, heads, P)`.
        dt: The step sizes, `(batch, length, heads)`. They get `dt_bias`, then softplus, then `dt_limit`.
        A: `(heads,)`, real.
        B: `(batch, length, groups, N)`. Adjacent heads share a group.
        C: Likewise.
        D: `(heads,)` or `(heads, P)`.
        z: The gate, of the shape and dtype of `x`. Without it the output is not gated.
        dt_bias: `(heads,)`.
        dt_softplus: Pass `dt` through softplus.
        dt_limit: The least and the most step size.
        initial_state: `(sequences, heads, P, N)`.
        return_final_state: Return `(y, state)`. The state is float32.
        cu_seqlens: `(sequences + 1,)` integer boundaries of sequences packed into a batch of 1.

    Returns:
        `y`, of the shape of `x`, or `(y, state)`.
    """
    options = bool(dt_softplus), *checks.limits(dt_limit), initial_state, bool(return_final_state), cu_seqlens
    return gated(_checked, SsdCall(autocast(x), dt, A, autocast(B), autocast(C), D, dt_bias, *options), z)


def ssd_step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    dt_limit: tuple[float, float] | None = None,
    state: Tensor,
) -> Tensor:
    """Run `ssd` on one token, whose tensors have no axis of length.

    Args:
        state: `(batch, heads, P, N)` in float32. It is updated in place.
    """
    least, most = checks.limits(dt_limit)
    call = StepCall(autocast(x), dt, A, B, C, D, dt_bias, bool(dt_softplus), least, most, state, autocast(z))
    if not needs_gradients(call):
        return STEP(call, checks.step, ("state",))[0]
    checks.step(call)  # a sequence of one has a backward pass
    y, final = SSD(calls.as_sequence(call._replace(x=call.x.to(state.dtype)), state.clone()), unchecked)
    state.copy_(final)
    return (y[:, 0] if call.z is None else y[:, 0] * silu(call.z.to(y.dtype))).to(call.x.dtype)
