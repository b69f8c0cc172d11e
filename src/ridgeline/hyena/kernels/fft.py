"""Overlap-save convolution on cuFFT, in slabs of bounded size. Launches fft_window.cu and fft_product.cu."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.hyena import calls, routes
from ridgeline.hyena.calls import FftCall
from ridgeline.runtime.launch import ELEMENT_NAMES, Kernel, ceil_div, describe, integers
from ridgeline.runtime.layouts import is_channel_last

_FOLDER = Path(__file__).parent
_THREADS = 256
_WINDOW_ELEMENTS = 8 * _THREADS  # that a block of fft_window.cu moves
_CHANNEL_LAST_BAND = 16
_PRODUCT_OWN = 2

CONVOLVE, CORRELATE = (
    Kernel(_FOLDER / "fft_product.cu", _THREADS, THREADS=_THREADS, OWN=_PRODUCT_OWN, CORRELATE=way)
    for way in (False, True)
)


@cache
def window_kernel(element: str, channel_last: bool, epilogue: bool) -> Kernel:
    band = _CHANNEL_LAST_BAND if channel_last else 1
    shared_bytes = 4 * (_WINDOW_ELEMENTS + 2 * band)
    parameters: dict[str, int | str] = {"THREADS": _THREADS, "ELEMENT": element, "BAND": band, "EPILOGUE": epilogue}
    return Kernel(_FOLDER / "fft_window.cu", _THREADS, shared_bytes, **parameters)


class _Windows:
    """The windows of one (batch, channels, length) tensor, moved a slab at a time.

    The signal is `u * factor`. With `reverse`, time runs backwards. With `trimmed`, windows are zero in their overlap.
    """

    def __init__(
        self,
        route: routes.FftRoute,
        u: Tensor,
        gate: Tensor | None = None,
        y: Tensor | None = None,
        skip: Tensor | None = None,
        *,
        factor: Tensor | None = None,
        reverse: bool = False,
        trimmed: bool = False,
    ) -> None:
        self.route, self.device, self.trimmed = route, u.device, trimmed
        batch, self.channels, self.length = u.shape
        self.row_windows = ceil_div(self.length, route.hop)
        self.count = batch * self.row_windows
        self.element, self.channel_last = ELEMENT_NAMES[u.dtype], is_channel_last(u)
        self.arrays = b"".join(describe(x, reverse=reverse) for x in (u, factor, gate, y)) + describe(skip)

    def transform(self, first_channel: int, first_window: int) -> Tensor:
        route = self.route
        shape = (route.slab_windows * route.slab_channels, route.size // 2)
        slab = torch.empty(shape, dtype=torch.complex64, device=self.device)
        self._move(slab, first_channel, first_window, epilogue=False)
        return torch.fft.fft(slab)

    def finish(self, spectrum: Tensor, first_channel: int, first_window: int) -> None:
        self._move(torch.fft.ifft(spectrum, norm="forward"), first_channel, first_window, epilogue=True)

    def _move(self, slab: Tensor, first_channel: int, first_window: int, epilogue: bool) -> None:
        route = self.route
        band = _CHANNEL_LAST_BAND if self.channel_last else 1
        parts = ceil_div(route.hop if epilogue else route.size, _WINDOW_ELEMENTS // band)
        sizes = integers(
            *(slab.data_ptr(), route.size, route.overlap, route.hop, self.row_windows, first_window, self.count),
            *(first_channel, self.channels, route.slab_channels, self.length, self.trimmed),
        )
        blocks = route.slab_windows * parts * ceil_div(route.slab_channels, band)
        window_kernel(self.element, self.channel_last, epilogue).on(self.device)(blocks, self.arrays + sizes)


class _Sweep:
    """Goes through a call's channels in slabs, with the spectra of their filters."""

    def __init__(self, u: Tensor, h: Tensor) -> None:
        batch, self.channels, length = u.shape
        self.group_size = self.channels // len(h)
        self.route = route = routes.choose_fft(batch, self.channels, length, *h.shape, u.element_size())
        filter_route = routes.FftRoute(route.size, 0, route.size, route.filter_rows, 1, route.filter_rows)
        self._filters = _Windows(filter_route, h[None, :, :length])
        self._response: Any = None
        self._first_channel = self._first_group = 0

    def __iter__(self) -> Iterator[int]:
        """Yield each slab's first channel."""
        for channel in range(0, self.channels, self.route.slab_channels):
            self._first_channel = channel
            last_group = (min(channel + self.route.slab_channels, self.channels) - 1) // self.group_size
            if self._response is None or last_group >= self._first_group + self.route.filter_rows:
                self._response, self._first_group = None, channel // self.group_size  # frees the old one
                self._response = self._filters.transform(self._first_group, 0)
            yield channel

    def convolve(self, spectrum: Tensor) -> Tensor:
        return self._multiply(CONVOLVE, spectrum, self._response)

    def correlate(self, spectrum: Tensor, other: Tensor) -> Tensor:
        return self._multiply(CORRELATE, spectrum, other)

    def _multiply(self, kernel: Kernel, spectrum: Tensor, other: Tensor) -> Tensor:
        rows, bins = spectrum.shape
        parameters = integers(
            *(spectrum.data_ptr(), other.data_ptr(), bins),
            *(self._first_channel, self.channels, self.route.slab_channels, self.group_size, self._first_group),
        )
        kernel.on(spectrum.device)(rows * ceil_div(bins // 2, _THREADS * _PRODUCT_OWN), parameters)
        return spectrum


def _convolve(u: Tensor, h: Tensor, skip: Tensor | None, gate: Tensor | None, y: Tensor) -> None:
    sweep = _Sweep(u, h)
    signal = _Windows(sweep.route, u, gate, y, skip)
    for channel in sweep:
        for window in range(0, signal.count, sweep.route.slab_windows):
            signal.finish(sweep.convolve(signal.transform(channel, window)), channel, window)


def fft_conv(call: FftCall) -> list[Tensor]:
    (y,) = calls.fft_results(call)
    if y.numel() > 0:
        _convolve(*call, y)
    return [y]


def _add_up_groups(dh: Tensor, rows: Tensor, channel: int, group_size: int, carried: Tensor | None) -> Tensor | None:
    """Sum the channels' `rows` from `channel` on into their groups. Returns the sum so far of a group that goes on."""
    head = min(-channel % group_size, len(rows))
    if head:
        carried = rows[:head].sum(0).add_(carried)  # type: ignore[arg-type]
        dh[channel // group_size] = carried
    first, whole = ceil_div(channel, group_size), (len(rows) - head) // group_size
    middle, tail = rows[head:].tensor_split([whole * group_size])
    dh[first : first + whole] = middle if group_size == 1 else middle.unflatten(0, (whole, group_size)).sum(1)
    return tail.sum(0) if len(tail) else carried


def gradients(call: Any) -> list[Tensor]:
    """Backwards in time, u's gradient is a convolution, and the filter's is a correlation with the same spectra."""
    found, (u, h, skip, gate, dy) = calls.gradients(call), call
    if u.numel() == 0:
        return [gradient.zero_() for gradient in found.values()]
    if gate is not None:
        _convolve(u, h, skip, dy, found["dgate"])
    sweep, taps = _Sweep(u, h), min(h.shape[1], u.shape[2])
    route, carried = sweep.route, None
    given = _Windows(route, dy, None, found["du"], skip, factor=gate, reverse=True)
    inputs = _Windows(route, u, reverse=True, trimmed=True)
    found["dh"][:, taps:] = 0
    for channel in sweep:
        total: Any = None
        for window in range(0, given.count, route.slab_windows):
            spectrum = given.transform(channel, window)
            part = sweep.correlate(inputs.transform(channel, window), spectrum)
            if route.slab_windows > 1:
                part = part.unflatten(0, (route.slab_windows, -1)).sum(0)
            total = part if total is None else total.add_(part)
            given.finish(sweep.convolve(spectrum), channel, window)
            del spectrum, part
        rows = torch.fft.ifft(total, norm="forward").view(torch.float32)[: sweep.channels - channel, :taps]
        carried = _add_up_groups(found["dh"][:, :taps], rows, channel, sweep.group_size, carried)
        if skip is not None:
            found["dskip"][channel : channel + len(rows)] = rows[:, 0]
        del rows
    return list(found.values())
