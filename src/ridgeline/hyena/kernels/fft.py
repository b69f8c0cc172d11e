"""Overlap-save convolution on cuFFT, in slabs of bounded size. Launches fft_window.cu and fft_product.cu."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ridgeline.hyena import routes
from ridgeline.hyena.calls import FftCall, fft_results
from ridgeline.runtime.launch import ELEMENT_NAMES, Kernel, ceil_div, describe, integers
from ridgeline.runtime.layouts import is_channel_last

_FOLDER = Path(__file__).parent
_THREADS = 256
_WINDOW_ELEMENTS = 8 * _THREADS  # that a block of fft_window.cu moves
_CHANNEL_LAST_BAND = 16
_PRODUCT_OWN = 2

PRODUCT = Kernel(_FOLDER / "fft_product.cu", _THREADS, THREADS=_THREADS, OWN=_PRODUCT_OWN)


@cache
def window_kernel(element: str, channel_last: bool, epilogue: bool) -> Kernel:
    band = _CHANNEL_LAST_BAND if channel_last else 1
    shared_bytes = 4 * (_WINDOW_ELEMENTS + 2 * band)
    parameters: dict[str, int | str] = {"THREADS": _THREADS, "ELEMENT": element, "BAND": band, "EPILOGUE": epilogue}
    return Kernel(_FOLDER / "fft_window.cu", _THREADS, shared_bytes, **parameters)


class _Windows:
    """The windows of one (batch, channels, length) tensor, moved a slab at a time."""

    def __init__(
        self,
        route: routes.FftRoute,
        u: Tensor,
        gate: Tensor | None = None,
        y: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> None:
        self.route, self.device = route, u.device
        batch, self.channels, self.length = u.shape
        self.row_windows = ceil_div(self.length, route.hop)
        self.count = batch * self.row_windows
        self.element, self.channel_last = ELEMENT_NAMES[u.dtype], is_channel_last(u)
        self.arrays = b"".join(map(describe, (u, gate, y, skip)))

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
            *(first_channel, self.channels, route.slab_channels, self.length),
        )
        blocks = route.slab_windows * parts * ceil_div(route.slab_channels, band)
        window_kernel(self.element, self.channel_last, epilogue).on(self.device)(blocks, self.arrays + sizes)


def fft_conv(call: FftCall) -> list[Tensor]:
    u, h, skip, gate = call
    (y,) = fft_results(call)
    if y.numel() == 0:
        return [y]
    batch, channels, length = u.shape
    groups, taps = h.shape
    group_size = channels // groups
    route = routes.choose_fft(batch, channels, length, groups, taps, u.element_size())
    signal = _Windows(route, u, gate, y, skip)
    filter_route = routes.FftRoute(route.size, 0, route.size, route.filter_rows, 1, route.filter_rows)
    filters = _Windows(filter_route, h[None, :, :length])
    bins = route.size // 2
    blocks = route.slab_windows * route.slab_channels * ceil_div(bins // 2, _THREADS * _PRODUCT_OWN)

    response, first_group = None, 0
    for first_channel in range(0, channels, route.slab_channels):
        last_group = (min(first_channel + route.slab_channels, channels) - 1) // group_size
        if response is None or last_group >= first_group + route.filter_rows:
            response, first_group = None, first_channel // group_size  # free the old one first
            response = filters.transform(first_group, 0)
        for first_window in range(0, signal.count, route.slab_windows):
            spectrum = signal.transform(first_channel, first_window)
            parameters = integers(
                *(spectrum.data_ptr(), response.data_ptr(), bins),
                *(first_channel, channels, route.slab_channels, group_size, first_group),
            )
            PRODUCT.on(u.device)(blocks, parameters)
            signal.finish(spectrum, first_channel, first_window)
            del spectrum
    return [y]
