"""The family's registered operations, on checked arguments: each joins a kernel and a portable path."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ridgeline.hyena import portable, results, routes
from ridgeline.hyena.kernels import fft, filters, modal_filter
from ridgeline.runtime.dispatch import Operation


def _deliver(found: list[Tensor], outputs: list[Tensor], into: list[Tensor] | None) -> list[Tensor]:
    return [out.copy_(result) for out, result in zip(outputs[:1] + (into or outputs[1:]), found, strict=True)]


def _fits(x: Tensor, length: int, weights: Tensor, log_poles: Tensor | None, cu_seqlens: Tensor | None) -> bool:
    """Whether one kernel takes the whole filter."""
    is_step = length == 1 and cu_seqlens is None
    return is_step or log_poles is not None or weights.shape[1] <= routes.max_taps(x.element_size())


def _why_not_modes(log_poles: Tensor | None) -> str | None:
    if log_poles is not None and log_poles.shape[1] > routes.MAX_MODES:
        return f"the kernels take up to {routes.MAX_MODES} modes, got {log_poles.shape[1]}"
    return None


def _convolve_slab(u: Tensor, taps: Tensor) -> Tensor:
    return fft.fft_conv(u.flatten(1, 2), taps, None, None)[0].unflatten(1, u.shape[1:3])


def _filter_results(*arguments: Any) -> list[Tensor]:
    x1, _, _, weights, log_poles, *_, cu_seqlens, want_state, _ = arguments
    return results.gated_filter(x1, weights, log_poles, cu_seqlens, want_state)


def _filter_kernel(*arguments: Any, into: list[Tensor] | None = None) -> list[Tensor]:
    x1, _, _, weights, log_poles, _, _, _, _, cu_seqlens, _, _ = arguments
    if _fits(x1, x1.shape[2], weights, log_poles, cu_seqlens):
        return filters.gated_filter(*arguments, into=into)
    found = portable.gated_filter(*arguments, long_convolve=_convolve_slab)
    return _deliver(found, _filter_results(*arguments), into)


def _block_results(*arguments: Any) -> list[Tensor]:
    z, short_weight, _, weights, log_poles, _, _, _, _, cu_seqlens, want_state, *_ = arguments
    return results.block(z, short_weight, weights, log_poles, cu_seqlens, want_state)


def _block_kernel(*arguments: Any, into: list[Tensor] | None = None) -> list[Tensor]:
    z, short_weight, _, weights, log_poles = arguments[:5]
    if short_weight.shape[1] <= routes.MAX_SHORT_TAPS and _fits(z, z.shape[1], weights, log_poles, arguments[9]):
        return filters.block(*arguments, into=into)
    return _deliver(portable.block(*arguments, gated_filter=_filter_kernel), _block_results(*arguments), into)


# y = x2 * (filter(u) + skip * u + bias) with u = x1 * v, or with u = x1 and no gate. `weights` are taps
# (last tap current if `reverse`), or the residues of `log_poles`.
GATED_FILTER = Operation(
    "hyena_filter",
    "Tensor x1, Tensor? x2, Tensor? v, Tensor weights, Tensor? log_poles, Tensor? skip, Tensor? bias, "
    "Tensor? state, Tensor? mask, Tensor? cu_seqlens, bool want_state, bool reverse",
    kernel=_filter_kernel,
    portable=portable.gated_filter,
    allocate=_filter_results,
    why_not_kernel=lambda *arguments: _why_not_modes(arguments[4]),
)

# The short filter, the split into streams, and the gated filter. See `Params::column` for the stream order.
BLOCK = Operation(
    "hyena_block",
    "Tensor z, Tensor short_weight, Tensor? short_bias, Tensor weights, Tensor? log_poles, Tensor? skip, "
    "Tensor? short_state, Tensor? state, Tensor? mask, Tensor? cu_seqlens, bool want_state, bool reverse, "
    "SymInt head_size, bool interleaved, bool flipped, bool masks_input",
    kernel=_block_kernel,
    portable=portable.block,
    allocate=_block_results,
    why_not_kernel=lambda *arguments: _why_not_modes(arguments[4]),
)

FFT_CONV = Operation(
    "fft_conv",
    "Tensor u, Tensor h, Tensor? skip, Tensor? gate",
    kernel=fft.fft_conv,
    portable=portable.fft_conv,
    allocate=lambda u, *_: [results.like_sequence(u)],
)

MODAL_FILTER = Operation(
    "modal_filter",
    "Tensor residues, Tensor log_poles, Tensor? times, SymInt length",
    kernel=modal_filter.modal_filter,
    portable=portable.modal_filter,
    allocate=lambda residues, _log_poles, _times, length: [
        residues.new_empty((residues.shape[0], length), dtype=results.working_dtype(residues))
    ],
)
