"""The Hyena operations in differentiable PyTorch, for any device.

Channels are processed in chunks, so that temporaries stay small. Inside a chunk, tensors are
(batch, groups, channels per group, time) and filters are (groups, size): no filter is expanded to the channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from ridgeline.ops.hyena.calls import BlockCall, FftCall, FilterCall, ModalFilterCall
from ridgeline.runtime.convolution import suits_conv2d
from ridgeline.runtime.launch import ceil_div
from ridgeline.runtime.layouts import working_dtype
from ridgeline.runtime.packing import Packing
from ridgeline.runtime.rates import finite_rates

_CPU_CHUNK = 2**20  # elements; about what the caches hold
_GPU_CHUNK = 2**25  # large enough to hide the launches
_DIRECT_TAPS = 16
_TOEPLITZ_TAPS = 512
_CHUNK = 32


def _chunks(x: Tensor, filters: list[Tensor | None], per_channel: list[Tensor | None]) -> Iterator[list[Any]]:
    """Yield each chunk's filter rows, then its part of each (batch, channels, n) tensor, in the working dtype."""
    batch, channels, length = x.shape
    groups = next(len(f) for f in filters if f is not None)
    channels_per_group = channels // max(groups, 1)
    width = max((_CPU_CHUNK if x.is_cpu else _GPU_CHUNK) // max(batch * length, 1), 1)
    dtype, chunk_groups = working_dtype(x), max(width // max(channels_per_group, 1), 1)

    # `split`, unlike slicing, has a backward pass that is linear in the number of chunks.
    def split(tensors: list[Any], size: int, dim: int) -> Iterator[list[Any]]:
        parts = [t if t is None else t.split(size, dim) for t in tensors]
        count = next(len(p) for p in parts if p is not None)
        return ([p and p[i] for p in parts] for i in range(count))

    grouped = [t if t is None else t.unflatten(1, (groups, channels_per_group)) for t in per_channel]
    for rows, chunk in zip(split(filters, chunk_groups, 0), split(grouped, chunk_groups, 1), strict=True):
        for part in split(chunk, width, 2):
            yield [t if t is None else t.to(dtype) for t in (*rows, *part)]


def _cat(parts: list[Tensor], dim: int) -> Tensor:
    """Concatenate along axis 1 or -1. `torch.cat` alone would transpose channel-last parts."""
    if parts[-1].stride(-1) == 1:
        return torch.cat(parts, dim)
    return torch.cat([part.movedim(-1, 1) for part in parts], 2 if dim == 1 else 1).movedim(1, -1)


def _join(chunks: list[Tensor]) -> Tensor:
    return chunks[0].flatten(1, 2) if len(chunks) == 1 else _cat([chunk.flatten(1, 2) for chunk in chunks], 1)


def _as_sequence(per_channel: Tensor | None) -> Tensor | None:
    return None if per_channel is None else per_channel[None, :, None]


def _toeplitz(taps: Tensor, history: int, outputs: int) -> Tensor:
    """Return the (groups, history + outputs, outputs) matrices that filter a window."""
    padded = pad(taps, (outputs - 1, history + outputs - taps.shape[1]))
    return padded.unfold(1, outputs, 1).flip(1)


def _product(chunks: Tensor, matrices: Tensor) -> Tensor:
    return torch.einsum("bgmni,gio->bgmno", chunks, matrices)


def _round_up(count: int) -> int:
    """Round to 4, 5, 6 or 8 times a power of two: FFTs are quick at these sizes, and their plans stay few."""
    if count <= 4:
        return count
    unit = 1 << ((count - 1).bit_length() - 3)
    return next(factor * unit for factor in (5, 6, 8) if factor * unit >= count)


def _fft_convolve(u: Tensor, taps: Tensor) -> Tensor:
    length = u.shape[-1]
    taps = taps[:, :length]
    size = _round_up(length + taps.shape[1] - 1)
    return torch.fft.irfft(torch.fft.rfft(u, size) * torch.fft.rfft(taps, size)[:, None], size)[..., :length]


def _convolve(extended: Tensor, taps: Tensor, long_convolve: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Filter a signal whose first K - 1 steps are history."""
    history = taps.shape[1] - 1
    length = extended.shape[-1] - history
    if length == 1 or extended.numel() == 0 or length == 0:
        return (extended[..., : history + 1] * taps.flip(1)[:, None, : extended.shape[-1]]).sum(-1, True)[..., :length]
    if history < _DIRECT_TAPS and suits_conv2d(extended, taps):
        weight = taps.flip(1).repeat_interleave(extended.shape[2], 0)[:, None, None]
        y = conv2d(extended.flatten(1, 2)[:, :, None], weight, groups=len(weight))  # conv1d drops channel-last
        return y[:, :, 0].unflatten(1, extended.shape[1:3])
    if history < _DIRECT_TAPS:
        y = extended[..., history:] * taps[:, None, :1]
        for lag in range(1, history + 1):
            y = torch.addcmul(y, extended[..., history - lag : -lag], taps[:, None, lag : lag + 1])
        return y
    if history >= _TOEPLITZ_TAPS or long_convolve is not _fft_convolve:
        return long_convolve(extended, taps)[..., history:]
    outputs = min(length, 2 * _CHUNK)
    windows = pad(extended, (0, -length % outputs)).unfold(-1, history + outputs, outputs)
    return _product(windows, _toeplitz(taps, history, outputs)).flatten(-2)[..., :length]


def _finite(
    u: Tensor, taps: Tensor, state: Tensor | None, packing: Packing | None, long_convolve: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    history, length = taps.shape[1] - 1, u.shape[-1]
    if packing is None:
        extended = _cat([u.new_zeros(*u.shape[:-1], history) if state is None else state, u], -1)
        return _convolve(extended, taps, long_convolve), extended[..., length:]
    extended, places, final = packing.with_histories(u, state, history)
    return _convolve(extended, taps, long_convolve)[..., places], final


def _scan(inputs: Tensor, log_decay: Tensor, linked: Tensor | None) -> Tensor:
    """Return s[n] = linked[n] * exp(log_decay) * s[n - 1] + inputs[n] along axis -2, by halving.

    Every level takes its own exponential, so a pole next to 1 does not drift.
    """
    count = inputs.shape[-2]
    if count == 1:
        return inputs
    even, odd = pad(inputs, (0, 0, 0, count % 2)).unflatten(-2, (-1, 2)).unbind(-2)
    links: Any = (None, None) if linked is None else pad(linked, (0, 0, 0, count % 2)).unflatten(0, (-1, 2)).unbind(1)

    def advance(state: Tensor, link: Tensor | None, added: Tensor) -> Tensor:
        return torch.addcmul(added, state if link is None else torch.where(link, state, 0), log_decay.exp())

    odd = _scan(advance(even, links[1], odd), 2 * log_decay, None if linked is None else links[0] & links[1])
    even = advance(pad(odd, (0, 0, 1, -1)), links[0], even)
    return torch.stack([even, odd], dim=-2).flatten(-3, -2)[..., :count, :]


def _modal(
    u: Tensor, residues: Tensor, log_poles: Tensor, state: Tensor | None, packing: Packing | None
) -> tuple[Tensor, Tensor]:
    length, device = u.shape[-1], u.device
    if state is None:
        state = u.new_zeros(len(u) if packing is None else packing.count, *u.shape[1:3], residues.shape[1])
    if length == 1 and packing is None:
        state = state + (log_poles.expm1()[:, None] * state + u)
        return (state * residues[:, None]).sum(-1, keepdim=True), state

    log_poles, chunk = finite_rates(log_poles), min(max(length, 1), _CHUNK)
    steps = torch.arange(chunk, device=device)
    powers = (log_poles[..., None] * torch.arange(chunk + 1, device=device)).exp()  # (groups, modes, chunk + 1)
    weighted = residues[..., None] * powers
    gather = powers[..., :chunk].flip(-1).transpose(1, 2)

    # Each sequence starts on a chunk of its own, and has one at least.
    if packing is None:
        count = max(ceil_div(length, chunk), 1)
        chunks = pad(u, (0, count * chunk - length)).unflatten(-1, (count, chunk))
        inputs = torch.cat([state[..., None, :], _product(chunks, gather)[..., :-1, :]], dim=-2)
        linked, last, rest = None, torch.full((1,), count - 1, device=device), length - (count - 1) * chunk
        tail_steps = torch.full((1,), rest, device=device)
    else:
        lengths = packing.ends - packing.starts
        count, sizes = length // chunk + packing.count, lengths // chunk + 1
        last, tail_steps = sizes.cumsum(0) - 1, lengths % chunk
        first = last + 1 - sizes
        places = packing.spread(first * chunk)
        chunks = u.new_zeros(*u.shape[:-1], count * chunk).index_copy(-1, places, u).unflatten(-1, (count, chunk))
        inputs = pad(_product(chunks, gather), (0, 0, 1, -1)).index_copy(-2, first, state.movedim(0, -2)[None])
        linked = torch.ones(count, 1, dtype=torch.bool, device=device).index_fill(0, first, False)

    entering = _scan(inputs, chunk * log_poles[:, None, None], linked)
    y = _product(chunks, _toeplitz(weighted[..., :chunk].sum(1), 0, chunk)) + _product(entering, weighted[..., 1:])

    # The final state takes only the real steps of the last chunk, moved to the chunk's end.
    tail = pad(chunks[..., last, :], (chunk, 0))
    tail = tail[..., torch.arange(len(last), device=device)[:, None], tail_steps[:, None] + steps]
    decay = (log_poles[:, None, None] * tail_steps[:, None]).exp()
    final = entering[..., last, :] * decay + _product(tail, gather)
    if packing is None:
        return y.flatten(-2)[..., :length], final[..., 0, :]
    return y.flatten(-2)[..., places], final[0].movedim(-2, 0)


def gated_filter(call: FilterCall, long_convolve: Callable[[Tensor, Tensor], Tensor] = _fft_convolve) -> list[Tensor]:
    x1, x2, v, weights, log_poles, skip, state, want_state, cu_seqlens, mask, bias, reverse = call
    if x1.dim() == 2:
        tokens: Any = [x if x is None else x[..., None] for x in (x1, x2, v)]
        y, *rest = gated_filter(call._replace(x1=tokens[0], x2=tokens[1], v=tokens[2]))
        return [y[..., 0], *rest]
    packing = None if cu_seqlens is None else Packing(cu_seqlens, x1.shape[-1])
    keep = None if mask is None else mask[:, None, None]
    filters = [weights.flip(1) if reverse else weights, log_poles]
    chunks = _chunks(x1, filters, [x1, x2, v, _as_sequence(skip), _as_sequence(bias), state])
    outputs, states = [], []
    for rows, poles, u, gate, value, gain, offset, initial in chunks:
        if value is not None:
            u = u * value
        if keep is not None:
            u = torch.where(keep, u, 0)
        if poles is None:
            y, final = _finite(u, rows, initial, packing, long_convolve)
        else:
            y, final = _modal(u, rows, poles, initial, packing)
        if gain is not None:
            y = torch.addcmul(y, gain, u)
        if offset is not None:
            y = y + offset
        if gate is not None:
            y = y * (gate if keep is None else torch.where(keep, gate, 0))  # NaN would reach the gradients
        if keep is not None:
            y = torch.where(keep, y, 0)
        outputs.append(y.to(x1.dtype))
        if want_state:
            states.append(final.clone())  # a view would keep the chunk alive
    return [_join(outputs), _join(states)] if want_state else [_join(outputs)]


def _split_streams(columns: Tensor, head_size: int, interleaved: bool) -> list[Tensor]:
    batch, width, length = columns.shape
    if interleaved:
        if 3 * head_size == width:
            return list(columns.unflatten(1, (head_size, 3)).unbind(2))
        columns = columns.unflatten(1, (width // 3, 3)).transpose(1, 2).flatten(1, 2)
    heads = columns.reshape(batch, width // (3 * head_size), 3, head_size, length)
    return [stream.flatten(1, 2) for stream in heads.unbind(2)]


def block(call: BlockCall, run_filter: Callable[[FilterCall], list[Tensor]] = gated_filter) -> list[Tensor]:
    z = call.z if call.z.dim() == 3 else call.z[:, None]
    if call.mask is not None and call.masks_input:
        z = torch.where(call.mask[..., None], z, 0)
    shared: dict[str, Any] = {"want_state": call.want_state, "cu_seqlens": call.cu_seqlens}
    short = FilterCall(z.mT, None, None, call.short_weight, state=call.short_state, bias=call.short_bias, **shared)
    columns, *short_final = run_filter(short._replace(reverse=True))
    x2, x1, v = _split_streams(columns, call.head_size, call.interleaved)
    if call.flipped:
        x1, x2 = x2, x1
    inner = FilterCall(x1, x2, v, call.weights, call.log_poles, call.skip, call.state, mask=call.mask, **shared)
    y, *final = run_filter(inner._replace(reverse=call.reverse))
    return [y.mT if call.z.dim() == 3 else y[..., 0], *short_final, *final]


def fft_conv(call: FftCall) -> list[Tensor]:
    u, h, skip, gate = call
    outputs = []
    for taps, signal, gain, factor in _chunks(u, [h], [u, _as_sequence(skip), gate]):
        y = _fft_convolve(signal, taps) if signal.numel() else signal * taps[:, None, :1]  # the FFT refuses empty input
        if gain is not None:
            y = torch.addcmul(y, gain, signal)
        outputs.append((y if factor is None else y * factor).to(u.dtype))
    return [_join(outputs)]


def modal_filter(call: ModalFilterCall) -> list[Tensor]:
    residues, log_poles, length, times = call
    dtype = working_dtype(residues)
    residues, log_poles = residues.to(dtype), finite_rates(log_poles.to(dtype))
    if times is not None:
        h = residues.new_zeros(len(residues), length)
        for residue, log_pole in zip(residues.T, log_poles.T, strict=True):
            h = torch.addcmul(h, residue[:, None], (log_pole[:, None] * times.to(dtype)).exp())
        return [h]
    # pole^(base + offset) factorises, which makes the sum over the modes a product of two small matrices.
    chunk = max(int(length**0.5), 1)
    arange = partial(torch.arange, device=residues.device)
    scales = residues[:, None] * (log_poles[:, None] * arange(0, length, chunk)[:, None]).exp()
    return [(scales @ (log_poles[..., None] * arange(chunk)).exp()).flatten(1)[:, :length]]
